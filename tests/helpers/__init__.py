"""What tests share. Worker processes import from here, so this file imports nothing."""

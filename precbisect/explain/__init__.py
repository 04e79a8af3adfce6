"""Every sentence about a finding or a verdict. The stages below hand on data, and it is worded here."""

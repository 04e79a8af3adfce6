from precbisect.cli import main

main()

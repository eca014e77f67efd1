from slotbus.cli.main import main

main()

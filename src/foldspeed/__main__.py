from foldspeed.cli import main

main()

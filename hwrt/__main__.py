from hwrt.cli import main

main()

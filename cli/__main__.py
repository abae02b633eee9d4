from modekit.cli import main

main()

from bedkeeper.cli import main

main()

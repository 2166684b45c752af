from bedkeeper_launcher.cli import main

main()

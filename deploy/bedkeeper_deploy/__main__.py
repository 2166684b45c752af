from bedkeeper_deploy.cli import main

main()

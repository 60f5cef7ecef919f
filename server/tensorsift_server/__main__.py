from tensorsift_server.cli.main import main

main()

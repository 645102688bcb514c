from panurge.cli.main import main

main()

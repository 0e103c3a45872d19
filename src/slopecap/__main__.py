from slopecap.cli import main

main()

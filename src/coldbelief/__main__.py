from coldbelief.cli import main

main()

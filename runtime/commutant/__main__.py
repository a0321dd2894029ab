from commutant.cli import main

main()

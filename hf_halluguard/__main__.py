from hf_halluguard.cli import main

main()

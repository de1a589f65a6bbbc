from wsi_engine.cli import main

main()

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:  # `-m` puts the working folder first, and it may be anybody's.
        del sys.path[0]
    from treadle.cli.main import main

    sys.exit(main())

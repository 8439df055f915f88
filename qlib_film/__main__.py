from qlib_film.cli import main

if __name__ == "__main__":
    main()

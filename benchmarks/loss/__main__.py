from benchmarks.loss.main import main

if __name__ == "__main__":
    main()

from benchmarks.all_reduce.main import main

if __name__ == "__main__":
    main()

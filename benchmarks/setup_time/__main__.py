from benchmarks.setup_time.main import main

if __name__ == "__main__":
    main()

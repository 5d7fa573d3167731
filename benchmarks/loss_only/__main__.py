from benchmarks.loss_only.main import main

if __name__ == "__main__":
    main()

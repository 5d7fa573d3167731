"""A Hydra launcher that hands its jobs to a worker, as joblib's does."""

from concurrent.futures import ThreadPoolExecutor

from hydra._internal.core_plugins.basic_launcher import BasicLauncher


class InWorker(BasicLauncher):
    def launch(self, job_overrides, initial_job_idx):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().launch, job_overrides, initial_job_idx).result()

"""Runs a suite on a Dask cluster of worker processes, with a copied canary.py."""

import sys

from distributed import Client, LocalCluster

import canary


def main(suite: str) -> int:
    # For a real cluster, give Client its address. Its workers need the suite's files, your app's
    # packages and your keys, at the same paths and under the same names as here.
    cluster = LocalCluster(n_workers=2, threads_per_worker=4, dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.upload_file(canary.__file__)
        result = canary.run(suite, executor=client.get_executor())
    print(canary.render(result, "console"), end="")
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

"""Compare the routing algorithms, uniform couplings and a dense head on one stem. Writes compare_routing.csv."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from recording import TRAINING_DIRECTORY, write_results

HEADS = ("dynamic", "leaky", "attention", "em", "uniform", "dense")
EPOCHS = 2


def build_compiled_model(head, data):
    import keras_capsnet as kc

    routing_options = {"routing_iterations": 1} if head == "uniform" else {"routing": head}
    schemas = data.reads, data.target
    model = (
        kc.ConvNet(*schemas) if head == "dense" else kc.CapsNet(*schemas, reconstruction_weight=0, **routing_options)
    )
    model.compile()
    return model


def run_experiment(source, head, seed):
    import keras

    import keras_capsnet as kc

    data = kc.data.load(source)
    keras.utils.set_random_seed(seed)
    model, start_time = build_compiled_model(head, data), time.perf_counter()
    batches = data.examples["train"].to_dataset(128, seed=seed)
    model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0)
    seconds, peak_rss_kb = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    scores = model.predict(data.test, verbose=0)
    accuracy = float(data.target.find_correct(scores, data.examples["test"].labels).mean())
    return {
        "head": head,
        "seed": seed,
        "test_accuracy": round(accuracy, 4),
        "train_seconds": round(seconds, 1),
        "peak_gb": round(peak_rss_kb / 1e6, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="fashion_mnist")
    source = parser.parse_args().data
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [pool.submit(run_experiment, source, head, seed).result() for seed in range(3) for head in HEADS]

    write_results(TRAINING_DIRECTORY / "compare_routing.csv", rows)

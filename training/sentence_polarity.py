"""Train an embedding, a GRU and routed capsules on Pang and Lee's sentence polarity data.

Writes sentence_polarity.csv.
"""

import argparse

import keras
import pandas as pd
from recording import TRAINING_DIRECTORY, write_results
from sklearn.model_selection import train_test_split

import keras_capsnet as kc

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a CSV file with the columns text and label")
    table = pd.read_csv(parser.parse_args().table)
    train, test = train_test_split(table, test_size=0.15, stratify=table["label"], random_state=0)
    train, validation = train_test_split(train, test_size=0.1, stratify=train["label"], random_state=0)
    vectorizer = keras.layers.TextVectorization(output_sequence_length=50)
    vectorizer.adapt(train["text"].tolist())
    train, validation, test = (
        (vectorizer(subset["text"].tolist()).numpy(), pd.factorize(subset["label"], sort=True)[0])
        for subset in (train, validation, test)
    )
    rows = []
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [
                keras.Input((None,), dtype="int32"),
                keras.layers.Embedding(vectorizer.vocabulary_size(), 64, mask_zero=True),
                keras.layers.Dropout(0.5),
                keras.layers.Bidirectional(keras.layers.GRU(32, return_sequences=True)),
                kc.layers.RoutedCapsules(2, 16, shared_weights=True),
                kc.layers.CapsuleLength(),
            ]
        )
        model.compile(kc.optimizers.OneCycleAdam(0.003), kc.losses.MarginLoss(), metrics=["accuracy"])
        model.fit(*train, 64, epochs=2, callbacks=[kc.callbacks.CyclePlanner(model.optimizer)], verbose=0)
        evaluation_sets = {"validation_accuracy": validation, "test_accuracy": test}
        split_accuracies = {
            name: round(model.evaluate(*subset, verbose=0)[1], 4) for name, subset in evaluation_sets.items()
        }
        rows.append({"seed": seed, **split_accuracies})
    write_results(TRAINING_DIRECTORY / "sentence_polarity.csv", rows)

"""Trains a small classifier in Keras on a dataset of slices or tissue samples.

python examples/train_keras.py DATASET --label diagnosis
"""

import argparse
from collections.abc import Sequence

import keras

from imaging_io import open_dataset


def main(argv: Sequence[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--label", required=True, help="a label with classes")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    dataset = open_dataset(arguments.dataset)
    labels = {name: feature.classes for name, feature in dataset.features.items() if feature.label and feature.classes}
    if not (classes := labels.get(arguments.label)):
        parser.error(f"--label must name a label with classes. {arguments.dataset} has: {', '.join(labels) or 'none'}.")
    # A text label arrives as the position of its class, and a number as itself.
    outputs = len(classes) if isinstance(classes[0], str) else max(classes) + 1
    batches = {split: dataset.to_tensorflow(split, label=arguments.label).batch(16) for split in dataset.counts}

    scale = keras.layers.Normalization()
    scale.adapt(batches["train"].take(4).map(lambda images, _: images))
    model = keras.Sequential(
        [
            keras.Input(dataset.features["image"].shape),
            scale,
            keras.layers.Conv2D(16, 5, strides=4, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(outputs),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    validation = batches.get("validation")
    fit = model.fit(batches["train"], validation_data=validation, epochs=arguments.epochs, shuffle=False, verbose=2)
    if "test" in batches:
        print(f"test accuracy {model.evaluate(batches['test'], verbose=0)[1]:.2f}")
    return fit.history


if __name__ == "__main__":
    main()

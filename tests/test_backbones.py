"""Named backbones: input normalization, and two-stage training (head on cached features, then fine-tuning)."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc
from keras_capsnet.backbones import pretrained
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import checkpoints, features, runs, train

IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture
def recipe(tmp_path):
    layers = keras.layers
    stem_layers = [
        layers.Rescaling(1 / 255),
        layers.Resizing(8, 8),
        layers.Conv2D(8, 3, 2),
        layers.BatchNormalization(),
    ]
    keras.Sequential([keras.Input((8, 8, 3)), *stem_layers]).save(tmp_path / "stem.keras")
    image_directory = save_class_directories(tmp_path / "photos", *generate_glyphs(40, 2, (12, 12, 3)), ["a", "b"])
    return Recipe(str(image_directory), backbone=str(tmp_path / "stem.keras"), epochs=2, routing_iterations=1)


@pytest.mark.slow
def test_two_stage_training_resumes_and_fine_tunes_the_backbone(recipe, tmp_path, monkeypatch):
    recipe, epoch_input_shapes = recipe.merge_settings({"fine_tune": 2}), []

    def interrupt_after_third_epoch(self, *arguments, save=checkpoints.TrainingCheckpoint.on_epoch_end):
        save(self, *arguments)
        epoch_input_shapes.append(self.model.input_shape[1:])
        if len(epoch_input_shapes) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.TrainingCheckpoint, "on_epoch_end", interrupt_after_third_epoch)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "run")
    assert train(recipe, tmp_path / "run")["epochs"] == 4 and not (tmp_path / "run" / runs.HEAD_DIRECTORY).exists()
    # Fine-tuning resizes the images to the backbone's input shape.
    assert [shape[-1] for shape in epoch_input_shapes] == [8, 8, 3, 3] and epoch_input_shapes[-1] == (
        8,
        8,
        3,
    )
    assert pd.read_csv(tmp_path / "run" / runs.HISTORY_FILE).epoch.tolist() == [1, 2, 3, 4]
    fine_tuned = keras.models.load_model(tmp_path / "run" / runs.MODEL_FILE).backbone
    original = pretrained.get(recipe.backbone).network
    is_changed = [
        not np.array_equal(*pair) for pair in zip(fine_tuned.get_weights(), original.get_weights(), strict=True)
    ]
    assert is_changed == [True, True, False, False, False, False]  # batch normalization stays frozen

    original.set_weights([weight + 1 for weight in original.get_weights()])
    original.save(recipe.backbone)
    with pytest.raises(ValueError, match="different backbone weights"):
        train(recipe, tmp_path / "run")


def test_head_on_cached_features_matches_the_full_model(recipe):
    data = recipe.load_data()
    recipe = recipe.resolve_defaults(data)
    head_recipe, feature_data = features.prepare_head_training(recipe, data)
    full_model, head_model = recipe.build_model(data), head_recipe.build_model(feature_data)
    for name in ("primary", "capsules"):
        full_model.get_layer(name).set_weights(head_model.get_layer(name).get_weights())
    x, cached_features = (dataset.examples["validation"].read(slice(None)) for dataset in (data, feature_data))
    np.testing.assert_allclose(head_model.encode(cached_features), full_model(x)["capsules"], atol=1e-5)


class HubBackbone(keras.Model):
    """An identity model whose `__module__` makes it pass for a KerasHub backbone."""

    __module__ = "keras_hub.models"

    def __init__(self, **kwargs):
        inputs = keras.Input((None, None, 3))
        super().__init__(inputs, keras.layers.Identity()(inputs), **kwargs)

    def get_config(self):
        return {"name": self.name}


def compute_primary_input(model, x):
    return model.compute(model.get_layer("primary").input, x)


def test_keras_hub_backbone_inputs_are_normalized_except_in_legacy_models(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(2, 1, 1, 1)).astype("float32")
    new_model = kc.CapsNet((1, 1, 1), 2, backbone=HubBackbone(), value_range=(0, 255))
    np.testing.assert_allclose(compute_primary_input(new_model, x), (x / 255 - IMAGENET_MEAN) / IMAGENET_STD, atol=1e-5)

    x = x.repeat(3, axis=-1)
    new_model = kc.CapsNet((1, 1, 3), 2, backbone=HubBackbone(), value_range=(0, 255))
    config = json.loads(json.dumps(new_model.get_config()))
    with keras.saving.custom_object_scope({"HubBackbone": HubBackbone}):
        np.testing.assert_allclose(
            compute_primary_input(kc.CapsNet.from_config(config), x),
            (x / 255 - IMAGENET_MEAN) / IMAGENET_STD,
            atol=1e-5,
        )
        config["backbone_pixels"] = None  # as the migration of an earlier config sets it
        (legacy_model := kc.CapsNet.from_config(config)).save_weights(tmp_path / "earlier.weights.h5")
        with pytest.raises(kc.UserError, match="load_model"):
            new_model.load_weights(tmp_path / "earlier.weights.h5")
        new_model = kc.load_model(tmp_path / "earlier.weights.h5", like=new_model)
    for model in (legacy_model, new_model):
        np.testing.assert_array_equal(compute_primary_input(model, x), x)


def test_hub_preset_supplies_normalization_and_image_size(tmp_path):
    hub = pytest.importorskip("keras_hub", reason="requires the `hub` extra", exc_type=ImportError)
    hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block").save_to_preset(tmp_path)
    converter = hub.layers.ResNetImageConverter(image_size=(16, 16), scale=[0.01, 0.02, 0.03], offset=-1)
    converter.save_to_preset(tmp_path)
    x = generate_glyphs(2, 2, (8, 8, 3))[0].astype("float32")
    kc.CapsNet((8, 8, 3), 2, backbone=tmp_path, value_range=(0, 255)).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(model.compute(model.get_layer("normalized").output, x), converter(x), atol=1e-4)
    assert not model.backbone.trainable_weights


def test_input_scale_is_stored_and_exported_when_the_backbone_takes_unscaled_inputs(tmp_path):
    model = kc.CapsNet((8, 8, 1), 2, backbone=keras.Sequential([keras.layers.Conv2D(4, 3)]), reconstruction_weight=0)
    model.adapt(np.linspace(0, 255, 128).reshape(2, 8, 8, 1))
    model.save(tmp_path / "model.keras")
    for copy in (keras.models.load_model(tmp_path / "model.keras"), kc.export.inference.build_inference_model(model)):
        assert copy.value_range == (0, 255)

"""Masks and corners in the samples that frcnn returns, in a caller's own samples, and through a transform."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import frcnn
from frcnn.data.dataset import load_and_divide
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.data.loader.batches import load_batches
from frcnn.data.own_data import for_training
from frcnn.data.sample_records import in_memory, transformed
from frcnn.data.splits.history import UNTRAINED
from frcnn.utils.progress import silent
from tests.drawn_shapes import mask_scenes, rotated_scenes, write_mask_dataset, write_rotated_dataset
from tests.helpers import settings, tiny_config

TASKS = ["masks", "rotated"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    writers = {"masks": write_mask_dataset, "rotated": write_rotated_dataset, "boxes": write_mask_dataset}
    return {
        task: frcnn.dataset(write(tmp_path_factory.mktemp(task)), f"task={task}")
        for task, write in writers.items()
    }


def first_batch(samples, task, *overrides, transform=None):
    config = tiny_config(f"task={task}", "augment.flip=0", *overrides)
    records = for_training(frcnn.Data(samples, None, ["a", "b", "c"]), config, silent).splits["train"].records
    specs = training_batches(records, config, range(1))
    (batch,) = load_batches(specs, config.data, torch.device("cpu"), transform, 3)
    return batch.images, batch.gt.tensors()


def test_a_sample_has_the_shapes_of_its_task(data):
    masks, rotated, boxes = (data[task].train[0] for task in (*TASKS, "boxes"))
    assert masks.masks.dtype == bool
    np.testing.assert_array_equal(masks.masks, [mask for _, mask in mask_scenes(1)["im0"][1]])
    np.testing.assert_allclose(rotated.corners, [each for _, each in rotated_scenes(1)["im0"][1]], atol=1e-4)
    assert masks.corners is rotated.masks is boxes.masks is boxes.corners is None


def test_a_sample_unpacks_into_four_and_its_copies_keep_their_masks(data):
    image, boxes, labels, path = sample = data["masks"].train[0]
    assert (image.ndim, boxes.shape, len(labels), path[-7:]) == (3, (2, 4), 2, "im0.png")
    for copy in (pickle.loads(pickle.dumps(sample)), sample._replace(path=None)):
        np.testing.assert_array_equal(copy.masks, sample.masks)


@pytest.mark.parametrize("task", TASKS)
def test_own_samples_give_the_same_batch_as_their_files(data, task):
    def own(sample):
        if task == "masks":
            return frcnn.Sample(sample.image, None, sample.labels, masks=torch.tensor(sample.masks).byte())
        return frcnn.Sample(
            sample.image, None, sample.labels, corners=sample.corners[:, [0, 3, 2, 1]].tolist()
        )

    expected = first_batch(data[task].train, task)
    torch.testing.assert_close(
        first_batch([own(each) for each in data[task].train], task), expected, atol=1e-3, rtol=0
    )


def mirrored(sample):
    width = sample.image.shape[1]
    return frcnn.Sample(
        sample.image[:, ::-1],
        sample.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0],
        sample.labels,
        masks=None if sample.masks is None else sample.masks[:, :, ::-1],
        corners=None if sample.corners is None else sample.corners * [-1, 1] + [width, 0],
    )


@pytest.mark.parametrize(("task", "field"), [("masks", "box_masks"), ("rotated", "corners")])
def test_shapes_go_through_a_transform(data, task, field):
    _, found = first_batch(data[task].train, task, transform=mirrored)
    _, expected = first_batch(data[task].train, task, "augment.flip=1")
    assert (found[field].float() - expected[field].float()).abs().mean() < (2 if task == "masks" else 1e-3)
    with pytest.raises(frcnn.UserError, match=f"has no (masks|corners), which task={task} needs"):
        first_batch(data[task].train, task, transform=lambda sample: frcnn.Sample(*sample))


@pytest.mark.parametrize("task", TASKS)
def test_ignored_regions_follow_a_transform_of_shapes(data, task):
    record = data[task].train.records[0]
    record = replace(record, objects=record.objects.replace(crowd=np.array([False, True])))
    result = transformed(record, mirrored, [0], False, 3, settings().input, task).objects
    x1, y1, x2, y2 = record.objects.boxes[1]
    np.testing.assert_allclose(result.ignore_boxes, [[64 - x2, y1, 64 - x1, y2]], atol=1e-4)


def test_masks_give_rotated_boxes_and_an_empty_mask_leaves_the_box():
    masks = np.zeros((2, 20, 30), bool)
    masks[0, 2:6, 3:9] = True
    sample = frcnn.Sample(
        np.zeros((20, 30, 3), np.uint8), [[3, 2, 9, 6], [9, 9, 20, 20]], [0, 0], masks=masks
    )
    masked, rotated = (in_memory(sample, "x", 1, settings().input, task).objects for task in TASKS)
    assert (masked.areas.tolist(), masked.shapes[1]) == ([24, 121], None)
    assert rotated.corners[0].tolist() == [[3, 2], [9, 2], [9, 6], [3, 6]]


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        (
            "masks",
            {"masks": np.ones((2, 8, 8))},
            r"train\[0\]: masks must be .* \[2, 80, 64\] here, not \[2, 8, 8\]",
        ),
        ("masks", {"boxes": [[0, 78, 2, 80]] * 2}, "object 0 lie outside its box"),
        ("rotated", {"corners": np.ones((2, 5))}, r"corners must be finite and \[N, 4, 2\]"),
        ("masks", {"masks": None}, "has no mask or polygon, which task=masks needs"),
    ],
)
def test_faulty_shapes_in_own_samples_are_refused(data, task, change, message):
    config, samples = settings(f"task={task}"), [data[task].train[0]._replace(**change)] * 2
    with pytest.raises(frcnn.UserError, match=message):
        given = for_training(frcnn.Data(samples, data[task].val, ["a", "b", "c"]), config, silent)
        load_and_divide(config, silent, UNTRAINED, given=given)


def test_samples_that_were_read_for_boxes_cannot_train_masks(data):
    with pytest.raises(frcnn.UserError, match=r'frcnn.dataset\(PATH, "task=masks"\)'):
        for_training(data["boxes"], settings("task=masks"), silent)

"""How an observation's parts are found, and what is refused."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.modules.support import BIT, group
from trl_marl.errors import UsageError
from trl_marl.modules import Actor, Architecture
from trl_marl.modules.structure import Columns


def seeing(shape, size=2, **traits):
    if isinstance(shape, dict):
        width = sum(map(math.prod, shape.values()))
        return group(BIT, size, "agents", width, observation_fields=tuple(shape.items()), **traits)
    return group(BIT, size, "agents", math.prod(shape), observation_shape=shape, **traits)


def structure(of, encoder_type="deepsets", **observation):
    return Architecture(encoder_type=encoder_type, observation=observation).structure(of)


@given(st.lists(st.integers(0, 9), max_size=8))
def test_columns_read_what_indexing_does(indices):
    x = torch.randn(2, 10)
    assert torch.equal(Columns.of(indices).read(x), x[:, indices])


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        *((shape, "last") for shape in [(7, 7, 3), (13, 13, 5), (457, 120, 3), (4, 4, 26)]),
        *((shape, "first") for shape in [(3, 7, 7), (26, 5, 5), (4, 84, 96)]),
        *((shape, None) for shape in [(3, 3, 3), (4, 84, 3), (26, 5, 4), (5, 4, 26)]),
    ],
)
def test_the_channels_are_found_or_left_open(shape, channels):
    assert structure(seeing(shape)).images[0].channels == channels
    assert structure(seeing(shape), channels="first").images[0].channels == "first"


def test_a_dicts_arrays_are_images_lists_masks_or_plain():
    shapes = {"a": (2,), "foes": (3, 2), "foes_mask": (3, 1), "grey": (4, 4), "walls": (2, 4)}
    found = structure(seeing(shapes, observation_bytes=("grey",)), position="a")
    assert [(each.name, each.start, each.channels_last) for each in found.images] == [
        ("grey", 11, (4, 4, 1))
    ]
    foes, walls = found.entities
    assert (foes.start, foes.count, foes.size, foes.mask.indices) == (2, 3, 2, [8, 9, 10])
    assert (walls.start, walls.mask) == (27, None)
    assert found.plain.indices == found.position.indices == [0, 1]


def test_a_table_of_floats_is_a_grid_only_for_a_cnn_without_an_image():
    assert structure(seeing((5, 6)), "cnn").images and structure(seeing((5, 6))).entities
    assert structure(seeing({"image": (5, 5, 3), "table": (5, 6)}), "cnn").entities


@pytest.mark.parametrize("size", [1, 3, 8])
def test_one_description_serves_every_team_size(size):
    lists = [{"start": 4, "size": 2, "count": "agents"}, {"size": 3, "count": "others", "mask": 2}]
    found = structure(seeing((4 + 2 * size + 3 * (size - 1) + 1,), size), entities=lists)
    x = torch.arange(found.size).float()
    (marks, _), (others, present) = (each.read(x) for each in found.entities)
    assert marks.flatten().tolist() == list(range(4, 4 + 2 * size))
    assert others.shape == (size - 1, 3) and present.all()
    assert found.plain.indices == [0, 1, 2, 3, found.size - 1]


@pytest.mark.parametrize(("mask", "present"), [(1, [0, 0, 1]), ("nonzero", [0, 1, 1])])
def test_an_entity_is_present_by_its_flag_or_by_not_being_padding(mask, present):
    [found] = structure(seeing((6,)), entities=[{"size": 2, "mask": mask}]).entities
    assert found.read(torch.tensor([0.0, 0, -5, 0, 7, 1]))[1].flatten().tolist() == present


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((3, 3, 3), {"encoder_type": "cnn"}, "model.observation.channels to first or last"),
        ((2, 5, 5, 3), {"encoder_type": "cnn"}, "Stack its frames"),
        ((9,), {"encoder_type": "cnn"}, "finds no image"),
        ((5, 5, 3), {"cnn": {"kernels": [3, 3, 3]}}, "Layer 3 .* is 1 x 1"),
        ((5, 5, 3), {"cnn": {"strides": [1]}}, "one number for each of the 3 layers"),
        ((84, 84, 3), {"encoder_type": "mlp"}, "Use model=cnn"),
        ((9,), {"observation": {"position": [8, 9]}}, "names column 9.* 0 to 8"),
        ({"pos": (2,)}, {"observation": {"velocity": "poss"}}, "Did you mean 'pos'"),
        ((9,), {"observation": {"entities": [{"size": 2, "count": 5}]}}, "reaches column 9"),
        ((9,), {"observation": {"entities": [{"size": 2, "start": 12}]}}, "reaches column 12"),
        ((9,), {"observation": {"entities": [{"size": 2}]}}, "has 9 from column 0 on"),
        ((9,), {"observation": {"entities": [{"size": 3, "mask": 3}]}}, "within one entity"),
        ((9,), {"observation": {"entities": [{"size": 3}, {"size": 1, "start": 8}]}}, "in both"),
        ((9,), {"observation": {"colour": 1}}, "observation.colour is wrong"),
        ((9,), {"encoder_type": "gnn", "gnn": {"position_in_nodes": False}}, "needs the agents'"),
        ((9,), {"encoder_type": "commnet", "commnet": {"radius": 1}}, "needs the agents'"),
        ((9,), {"encoder_type": "tarmac"}, "Set model.memory"),
        ((9,), {"encoder_type": "deepset"}, "Did you mean 'deepsets'"),
    ],
)
def test_what_cannot_be_read_is_refused(shape, settings, message):
    with pytest.raises(UsageError, match=message):
        Actor(seeing(shape), "logits", Architecture(**{"encoder_type": "deepsets", **settings}))

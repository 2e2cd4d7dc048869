import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from wayfold import WayfoldError
from wayfold.storage.tensors import read_description, reading_tensors, write_tensors

DESCRIPTION = {"cells": ["door", "0" * 64], "order": 2}
ARRAYS = {"weights": np.linspace(1, 2, 6).reshape(2, 3), "counts": np.arange(3, dtype=np.int32)}


def read(path):
    with reading_tensors(path, 1) as (description, arrays):
        return description, {name: array.tolist() for name, array in arrays.items()}


@pytest.fixture
def model(tmp_path):
    write_tensors(path := tmp_path / "model.safetensors", 1, DESCRIPTION, ARRAYS)
    return path


def test_a_file_reads_the_same_with_a_checksum_and_without(model, tmp_path):
    text = '{"format": 1, "cells": ["door", "%s"], "order": 2}' % ("0" * 64)
    save_file(ARRAYS, plain := tmp_path / "plain.safetensors", {"wayfold": text})
    written = {"format": 1, **DESCRIPTION}, {name: one.tolist() for name, one in ARRAYS.items()}
    assert read(model) == read(plain) == written
    assert load_file(model)["counts"].tolist() == [0, 1, 2]


def test_the_same_model_gives_the_same_bytes(model, tmp_path):
    write_tensors(again := tmp_path / "again.safetensors", 1, DESCRIPTION, ARRAYS)
    assert again.read_bytes() == model.read_bytes()


@pytest.mark.parametrize("reader", [read, read_description])
def test_any_changed_byte_is_damage(model, reader):
    whole = model.read_bytes()
    for position, byte in enumerate(whole):
        for other in {byte ^ 1, 0, ord("\t")} - {byte}:
            model.write_bytes(whole[:position] + bytes([other]) + whole[position + 1 :])
            with pytest.raises(WayfoldError, match="damaged"):
                reader(model)


def test_a_last_page_of_zeros_is_damage(model):
    write_tensors(model, 1, DESCRIPTION, {"weights": np.ones(2_000)})
    model.write_bytes(model.read_bytes()[:-4_096] + bytes(4_096))
    with pytest.raises(WayfoldError, match="damaged"):
        read(model)


def test_a_later_format_is_not_taken_for_damage(model):
    write_tensors(model, 2, DESCRIPTION, ARRAYS)
    with pytest.raises(WayfoldError, match="Upgrade wayfold"):
        read(model)

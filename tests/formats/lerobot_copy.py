"""Copies a dataset frame by frame through LeRobot's own class: ``python lerobot_copy.py SOURCE TARGET``."""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

source = LeRobotDataset("local/source", sys.argv[1], video_backend="pyav")
features = {key: feature for key, feature in source.features.items() if not key.endswith(("index", "timestamp"))}
target = LeRobotDataset.create("local/target", source.fps, features, sys.argv[2])
for index in range(len(source)):
    item, frame = source[index], {}
    for key, feature in features.items():
        value = np.asarray(item[key])
        is_camera = key in source.meta.camera_keys
        frame[key] = (
            (value * 255).round().astype(np.uint8).transpose(1, 2, 0) if is_camera else value.reshape(feature["shape"])
        )
    target.add_frame({**frame, "task": item["task"]})
    if index + 1 == source.meta.episodes[int(item["episode_index"])]["dataset_to_index"]:
        target.save_episode()
target.finalize()

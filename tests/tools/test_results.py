from pathlib import Path

import pytest

from agentrl.tools.results import to_content


def test_paths_and_image_parts_become_images():
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    caption = {"type": "text", "text": "a plot"}
    assert to_content([caption, part, Path("plot.PNG")]) == [caption, part, {"type": "image", "image": "plot.PNG"}]


def test_text_never_names_a_file_or_a_url():
    assert to_content("plot.png") == "plot.png"
    assert to_content(Path("notes.txt")) == '"notes.txt"'
    with pytest.raises(TypeError, match="data URL"):
        to_content({"type": "image_url", "image_url": {"url": "plot.png"}})

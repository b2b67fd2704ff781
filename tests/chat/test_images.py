import asyncio
import base64
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import PIL.Image
import pytest
import torch
from transformers import AutoProcessor, Qwen2VLProcessor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from agentrl.chat import ChatFormat, images, plain_messages
from agentrl.errors import TaskError
from agentrl.images import plain_data_url
from agentrl.rollouts.context_limit import ContextFull
from agentrl.tools.results import to_content
from agentrl.trajectory import StopReason
from tests.chat.kit import TEMPLATES, WEATHER, hermes, prompt, results, scripted, tokenizer_for, user

END = "<end_of_utterance>"


def picture(colour="red", size=(60, 40)):
    return PIL.Image.new("RGB", size, colour)


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def url_part(source):
    source = f"data:image/png;base64,{base64.b64encode(source).decode()}" if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": source}}


@pytest.fixture(scope="module")
def smolvlm():
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor.image_processor.do_image_splitting = False
    return processor


def qwen_vl(name):
    class WithoutVideo(Qwen2VLProcessor):  # Its video processor needs torchvision.
        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = tokenizer_for(TEMPLATES[name] + "{# <|image_pad|><|video_pad|> #}")
    return WithoutVideo(Qwen2VLImageProcessorPil(), tokenizer, chat_template=tokenizer.chat_template)


def assert_as_the_processor_gives(processor, session, pictures):
    """Compares with the processor's own work on the whole conversation, from its text with placeholders folded."""
    (segment,) = session.trajectory().segments
    text, cursor = "", 0
    for placed in segment.images:
        text += processor.tokenizer.decode(segment.ids[cursor : placed.start]) + processor.image_token
        cursor = placed.end
    text += processor.tokenizer.decode(segment.ids[cursor:])
    assert segment.ids == processor(text=[text], images=[pictures])["input_ids"][0]
    for placed, each in zip(segment.images, pictures, strict=True):
        alone = processor.image_processor([each], return_tensors="pt")
        assert set(placed.image.inputs) == set(alone) - {"rows", "cols"}
        assert all(torch.equal(value, alone[key]) for key, value in placed.image.inputs.items())
    assert list(session.engine.requests[-1].images) == segment.images
    return text


@pytest.mark.parametrize("splitting", [False, True])
async def test_a_prompt_image_then_a_tool_image_of_another_size(smolvlm, splitting, monkeypatch):
    monkeypatch.setattr(smolvlm.image_processor, "do_image_splitting", splitting)
    monkeypatch.setattr(smolvlm.image_processor, "size", type(smolvlm.image_processor.size)(longest_edge=1024))
    pictures = [picture(), picture("blue", (30, 90))]
    session = scripted(ChatFormat(smolvlm), ' CALL weather {"city": "A"}' + END, " Blue" + END)
    messages = [user([pictures[0], "What is this?"])]
    reply = await session.chat(messages, [WEATHER])
    await session.chat([*messages, reply, *results(reply, ["Look:", pictures[1], "\n\nDone"])], [WEATHER])

    text = assert_as_the_processor_gives(smolvlm, session, pictures)
    assert text.endswith(
        f'User:<image>What is this?{END}\nAssistant: CALL weather {{"city": "A"}}{END}\n'
        f"User: RESULT Look:<image>\n\nDone{END}\nAssistant: Blue{END}"
    )
    assert [placed.end - placed.start > 67 for placed in session.engine.requests[1].images] == [splitting] * 2
    assert json.dumps(session.trajectory().messages).count("data:image/png;base64,") == 2


async def test_qwen_vl_with_results_that_arrive_out_of_order():
    processor, pictures = qwen_vl("qwen3_vl"), [picture(size=(112, 56)), picture("blue"), picture("green", (56, 140))]
    session = scripted(ChatFormat(processor), hermes(city="A") + "\n" + hermes(city="B") + "<|im_end|>", "<|im_end|>")
    messages = [user([pictures[0], "What is this?"])]
    reply = await session.chat(messages, [WEATHER])
    await session.chat([*messages, reply, *reversed(results(reply, [pictures[1]], [pictures[2]]))], [WEATHER])
    text = assert_as_the_processor_gives(processor, session, pictures)
    assert text.count("<tool_response>\n<|vision_start|><|image_pad|><|vision_end|>\n</tool_response>") == 2


async def test_an_image_that_the_tool_role_would_drop_is_shown_in_a_user_turn():
    source = TEMPLATES["qwen3_vl"].replace(
        "{%- for message in messages %}",
        "{%- for message in messages %}"
        "{%- if message.role == 'tool' and message.content is not string %}{%- continue %}{%- endif %}",
    )
    processor = qwen_vl("qwen3_vl")
    session = scripted(ChatFormat(processor, chat_template=source), hermes(city="A") + "<|im_end|>", "<|im_end|>")
    reply = await session.chat([user("Hi")], [WEATHER])
    await session.chat([user("Hi"), reply, *results(reply, ["Map", picture()])], [WEATHER])
    assert "<|im_start|>user\nMap<|vision_start|>" in assert_as_the_processor_gives(processor, session, [picture()])


async def test_tokens_and_pixels_join_together_or_not_at_all(smolvlm):
    chat = ChatFormat(smolvlm)
    first = smolvlm.tokenizer.encode(" Show me" + END)
    session = scripted(chat, first, max_tokens=chat.prompt_length([user("Hi")]) + len(first) + 10)
    reply = await session.chat([user("Hi")])
    before = session.trajectory().segments
    with pytest.raises(ContextFull):
        await session.chat([user("Hi"), reply, user([picture()])])
    assert session.trajectory().segments == before and not before[0].images


async def test_a_placeholder_or_a_path_in_text_stays_text(smolvlm, tmp_path):
    picture().save(tmp_path / "a.png")
    session = scripted(ChatFormat(smolvlm), END)
    await session.chat([user([str(tmp_path / "a.png"), picture(), "<image><fake_token_around_image>"])])
    request = session.engine.requests[0]
    assert (len(request.images), request.prompt.count(smolvlm.image_token_id)) == (1, 64)
    assert "a.png" in prompt(session)


async def test_one_picture_in_any_form_is_processed_once_and_off_the_event_loop(smolvlm, tmp_path, monkeypatch):
    path, threads, call = tmp_path / "a.png", [], type(smolvlm).__call__
    picture().save(path)
    monkeypatch.setattr(
        type(smolvlm), "__call__", lambda *a, **k: threads.append(threading.current_thread()) or call(*a, **k)
    )
    forms = [picture(), {"type": "image", "image": picture()}, {"type": "image", "image": path}]
    forms += [url_part(str(path)), url_part(png(picture()))]
    chat = ChatFormat(smolvlm)
    sessions = [scripted(chat, END) for _ in forms]
    await asyncio.gather(*(session.chat([user([form])]) for session, form in zip(sessions, forms, strict=True)))
    assert len({id(session.engine.requests[0].images[0].image.inputs) for session in sessions}) == 1
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_the_cache_is_bounded(monkeypatch):
    processor = qwen_vl("qwen2_5_vl")
    red, green, blue = (url_part(png(picture(colour)))["image_url"]["url"] for colour in ("red", "green", "blue"))
    monkeypatch.setattr(images, "CACHE_BYTES", 2.5 * images.ImageCache(processor).expand(red).nbytes)
    cache = images.ImageCache(processor)
    first = cache.expand(red)
    second = cache.expand(green)
    assert cache.expand(red) is first
    cache.expand(blue)
    assert cache.expand(red) is first and cache.expand(green) is not second


@pytest.mark.parametrize("keep_history", [False, True])
async def test_a_canvas_that_is_redrawn_shows_what_it_held_at_each_turn(keep_history):
    session, canvas, messages = scripted(ChatFormat(qwen_vl("qwen2_5_vl")), "A<|im_end|>", "B<|im_end|>"), picture(), []
    for colour in ("red", "blue"):
        canvas.paste(colour, (0, 0, *canvas.size))
        messages = [*messages * keep_history, user([canvas])]
        messages.append(await session.chat(messages))
    first, second = ([placed.image.digest for placed in request.images] for request in session.engine.requests)
    assert second[:-1] == first * keep_history and second[-1] != first[0]


async def test_a_bad_image_fails_its_task_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.images.MAX_IMAGE_PIXELS", 10_000)
    monkeypatch.setattr("agentrl.images.MAX_IMAGE_BYTES", 2**20)
    (tmp_path / "cut.png").write_bytes(png(PIL.Image.effect_noise((90, 90), 50))[:2000])
    (tmp_path / "notes.png").write_text("not a picture")
    (tmp_path / "heavy.png").write_bytes(png(picture()) + bytes(2**20))
    picture(size=(101, 100)).save(tmp_path / "wide.png")
    cases = [
        (url_part(str(tmp_path / f"{name}.png")), rf"{name}\.png: .*{why}")
        for name, why in {
            "cut": "truncated",
            "notes": "damaged",
            "heavy": "1 MB",
            "wide": "101 x 100",
            "gone": "no such",
        }.items()
    ]
    cases += [(url_part(b"junk"), "data:image/png;base64,anVuaw==.*damaged"), (picture(size=(200, 200)), "200 x 200")]
    chat = ChatFormat(qwen_vl("qwen2_5_vl"))
    for part, message in cases:
        session = scripted(chat)
        with pytest.raises(TaskError, match=message):
            await session.chat([user([part])])
        session.finish(StopReason.ERROR, [user([part])])
        assert session.trajectory().segments == []


async def test_a_text_model_refuses_an_image():
    with pytest.raises(TaskError, match="no image processor"):
        await scripted("qwen2_5").chat([user([picture()])])


def test_urls_and_paths_are_read_unless_forbidden(tmp_path):
    (tmp_path / "a.png").write_bytes(png(picture()))
    expected = [user([url_part(png(picture()))])]
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        for source, option in ((url, "allow_urls"), (str(tmp_path / "a.png"), "allow_paths")):
            with pytest.raises(TaskError, match="not allowed"):
                plain_messages([user([url_part(source)])], **{option: False})
            assert plain_messages([user([url_part(source)])]) == expected
    assert plain_messages(expected, allow_paths=False, allow_urls=False) == expected


def test_a_path_object_is_an_image_and_a_string_is_text(tmp_path):
    picture().save(path := tmp_path / "red.png")
    (message,) = plain_messages([user([path, str(path)])])
    assert message["content"] == [url_part(path.read_bytes()), {"type": "text", "text": str(path)}]
    with pytest.raises(TaskError, match="paths are not allowed"):
        plain_messages([user([path])], allow_paths=False)


def square(mode, ground, ink, **info):
    image = PIL.Image.new(mode, (16, 16), ground)
    image.paste(PIL.Image.new(mode, (8, 8), ink), (4, 4))
    image.info.update(info)
    return image


def palette_square():
    image = square("P", 0, 1, transparency=0)
    image.putpalette([0, 0, 0] * 2)
    return image


def black_and_white_on_clear():
    image = square("RGBA", (0, 0, 0, 0), "black")
    image.paste("white", (12, 12, 16, 16))
    return image


SQUARES = {
    "black on clear": square("RGBA", (0, 0, 0, 0), "black"),
    "white on clear": square("RGBA", (255, 255, 255, 0), "white"),
    "black and white on clear": black_and_white_on_clear(),
    "grey with alpha": square("LA", (0, 0), (0, 255)),
    "palette": palette_square(),
    "a colour that stands for clear": square("RGB", (1, 1, 1), "black", transparency=(1, 1, 1)),
    "16 bits": square("I;16", 2000, 60000),
    "12 of 16 bits": square("I;16", 300, 4000),
    "16 bits with a clear value": square("I;16", 2000, 60000, transparency=2000),
    "32 bits": square("I", -70000, -5),
    "floats": square("F", 0.1, 0.9),
    "floats with gaps": square("F", float("nan"), 0.9),
}


def pixels(url):
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.parametrize("name", SQUARES)
def test_a_square_stays_visible_however_its_picture_arrives(name, tmp_path):
    image = SQUARES[name]
    path = tmp_path / ("square.tiff" if image.mode in ("I", "F") else "square.png")
    image.save(path)
    seen = []

    def processor(images, **options):
        seen.append(images[0][0])
        return {"input_ids": torch.zeros(1, 1)}

    processor.image_token = "<image>"
    file_parts = [{"type": "image", "image": path}, {"type": "image", "image": {"bytes": path.read_bytes()}}]
    for content in ([image], to_content(image), *([part] for part in file_parts), [url_part(path.read_bytes())]):
        (message,) = plain_messages([{"role": "user", "content": content}])
        url = message["content"][0]["image_url"]["url"]
        images.ImageCache(processor).expand(url)
        seen.append(pixels(plain_data_url(url)))
    assert len({each.tobytes() for each in seen}) == 1
    grey = seen[0].convert("L")
    assert abs(grey.getpixel((8, 8)) - grey.getpixel((0, 0))) > 100


def test_a_photograph_is_turned_upright_once(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    picture().save(path := tmp_path / "turned.jpg", exif=exif)
    with PIL.Image.open(path) as opened:
        for content in ([path], [opened], to_content(opened)):
            (message,) = plain_messages([{"role": "user", "content": content}])
            assert pixels(plain_data_url(message["content"][0]["image_url"]["url"])).size == (40, 60)

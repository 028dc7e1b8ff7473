"""The HTML report, as a browser shows it."""

import base64
import io
import json
import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

import mmreplay
from mmreplay.reports.page import content, players
from tests.viewing.conftest import MARKUP, shade

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""


class Page:
    def __init__(self, driver):
        self.driver = driver

    def __call__(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector, expression="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.driver.execute_script(script, selector)

    def click(self, selector, text):
        self.driver.find_elements(By.CSS_SELECTOR, selector)[self.each(selector).index(text)].click()

    def column(self, number):
        return self.each(f"#episodes tbody td:nth-child({number})")

    def pixels(self):
        files = (io.BytesIO(base64.b64decode(url.split(",")[1])) for url in self.each("#cameras img", "e.src"))
        return [np.array(Image.open(file))[8, 8].tolist() for file in files]

    def emulate(self, width, scheme):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("needs Chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    """Exports a store and opens the page. A script's error fails the test, and so does a request, which is refused."""

    def show(source, **options):
        mmreplay.export(source, tmp_path / "report.html", force=True, **options)
        (page := Page(browser)).emulate(1200, "light")
        browser.get((tmp_path / "report.html").as_uri())
        return page

    yield show
    assert browser.get_log("browser") == []


def data(path, **options):
    transfer = mmreplay.export(path, out := path.with_name("report.html"), force=True, **options)
    found = json.loads(re.search('application/json">(.*?)</script>', out.read_text())[1])
    assert found["notes"] == transfer.notes
    return found


def test_one_slider_and_the_keys_move_every_camera_plot_and_text(arm, show):
    page = show(arm)
    assert page.each("#choices button") == ["Episode 2 · best", "Episode 1 · worst", "Episode 3 · newest"]

    def assert_at(step, reward):
        assert page("#position").text.endswith(f"step {step}")
        top, (red, _, _) = page.pixels()
        assert top == shade(step) and abs(red - shade(step)) <= 2
        assert page.each("#plots .legend b") == list(map(str, [reward, step % 3, step, -step]))
        assert page.each("#texts dd")[0].endswith(f" {step // 25}")
        assert len(set(page.each("#plots .marker", "e.style.left"))) == 1

    assert_at(18, 2)
    for keys, step in [([Keys.RIGHT] * 2, 20), ([Keys.SHIFT, Keys.RIGHT], 30), ([Keys.LEFT], 29)]:
        page("body").send_keys(*keys)
        assert_at(step, 2)
    page("#slider").send_keys(Keys.END)
    assert_at(37, 2)
    page.click("#choices button", "Episode 1 · worst")
    assert_at(12, -1)
    page("#play").click()
    WebDriverWait(page.driver, 30).until(lambda _: page("#position").text.endswith("step 17"))
    assert_at(17, -1)


def test_the_table_sorts_filters_and_leads_to_the_player(arm, show):
    page = show(arm)
    assert page.column(1) == ["3", "2", "1", "0"]
    page.click("#episodes th button", "Return")
    assert page.column(4) == ["40", "12", "0", "-6"]
    page.click("#episodes th button", "Return")
    assert page.column(1) == ["1", "3", "0", "2"]
    page("#filter").send_keys("success=false")
    assert page.column(1) == ["1", "3"]
    page("#episodes td button").click()
    assert page.each("#choices [aria-pressed=true]") == ["Episode 1 · worst"]


def test_markup_stays_text(arm, show):
    page = show(arm.rename(arm.with_name("<i>a")))
    assert page.driver.title == "<i>a · mmreplay" and not page.each("img[src=x]") and not page.each("h1 *")
    assert page.each("figcaption") == ["obs/top", f"obs/{MARKUP}"]
    assert page.each("#meta dt")[0] == page.each("#meta dd")[0] == MARKUP
    assert f"{MARKUP}={MARKUP} 3" in page.each(".label") and f"{MARKUP} 0" in page.each("#texts dd")


def test_narrow_and_dark(arm, show):
    page, style = show(arm), "getComputedStyle(e).backgroundColor"
    light = page.each("body", style)
    page.emulate(360, "dark")
    WebDriverWait(page.driver, 30).until(lambda _: max(page.each("canvas", "e.clientWidth")) < 360)
    assert page.each("html", "e.scrollWidth <= innerWidth") == [True] and page.each("body", style) != light


@pytest.mark.parametrize(
    ("steps", "sections"),
    [
        (None, set()),
        ({"obs": np.zeros(1)}, {"curves", "player", "episodes", "fields"}),
        ({"obs": np.array(["a", "b"], object)}, {"curves", "player", "episodes", "notes"}),
        ({"obs": np.ones((3, 0)), "action": np.ones(3, complex)}, {"curves", "player", "episodes", "notes"}),
        (
            {"obs": np.full((3, 20, 20), np.nan), "reward": [np.inf, 1e308, -1e308], "terminated": [True] * 3},
            {"findings", "curves", "player", "episodes", "fields", "notes"},
        ),
    ],
    ids=["empty", "one number", "text", "nothing real", "nothing finite"],
)
def test_odd_stores_that_are_being_written(path, show, steps, sections):
    with mmreplay.ReplayBuffer(path, 100) as writer:
        if steps:
            writer.extend(**steps)
            writer.commit()
            writer.extend(**steps)
        page = show(path)
    assert set(page.each("section:not([hidden])", "e.id")) == sections
    assert page.each("#facts dd")[0] == str(len(steps["obs"]) if steps else 0)
    assert not re.search("undefined|null", page("main").text)


def test_chosen_episodes_are_played_and_all_are_listed(arm):
    found = data(arm, episodes=[0, 38], fields=["reward", "obs/top"])
    assert [(player["number"], len(player["ids"])) for player in found["players"]] == [(0, 12), (3, 4)]
    assert [field["key"] for field in found["fields"]] == ["obs/top", "reward"]
    assert found["curves"] == {"episodes": [0, 1, 2, 3], "lengths": [12, 6, 20, 4], "returns": [12, -6, 40, 0]}
    assert found["fields"][1]["drift"]["mean"] == [[1] * 12 + [-1] * 6 + [2] * 20 + [0] * 4]


def test_it_says_what_it_left_out(arm, monkeypatch):
    for name, most in {"_MOST_POINTS": 2, "_MOST_PLAYED": 1, "_IMAGE_NUMBERS": 5000}.items():
        monkeypatch.setattr(content, name, most)
    monkeypatch.setattr(players, "_FRAME_BYTES", 4000)
    found = data(arm, episodes=[18, 38])
    (player,), notes = found["players"], "\n".join(found["notes"])
    assert player["stride"] > 1 and len(player["cameras"][0]["frames"]) == -(-20 // player["stride"])
    for words in ("first 1 of the 2 episodes", "judged by 14 evenly", "about 2.0 episodes", "pictures of one step in"):
        assert words in notes
    assert found["curves"]["returns"] == [3, 20]


def test_a_long_table_keeps_the_best_the_worst_and_the_newest(path):
    rewards = np.random.default_rng(0).permutation(6000).astype(float)
    with mmreplay.ReplayBuffer(path, None) as buffer:
        buffer.extend(np.zeros(6000), reward=rewards, terminated=np.ones(6000, bool))
    found = data(path)
    assert {rewards.argmin(), rewards.argmax(), 5999} <= {row[0] for row in found["table"]}
    assert f"The table has {len(found['table']):,} of the 6,000" in "".join(found["notes"])


def test_steps_that_are_evicted_meanwhile_do_no_harm(path):
    frames = np.ones((50, 16, 16), np.uint8)
    with mmreplay.ReplayBuffer(path, 50) as writer:
        writer.extend(frames, reward=np.ones(50))

        def go_on(done, total):
            writer.extend(frames[:30], reward=np.ones(30))

        assert mmreplay.export(writer, path.with_name("a.html"), progress=go_on).steps == 50
        assert writer.ids.start >= 50


@pytest.mark.parametrize("name", ["a.html", "a.mp4"])
def test_force_replaces_only_an_export(arm, tmp_path, name):
    mmreplay.export(arm, out := tmp_path / name, episodes=[0])
    with pytest.raises(mmreplay.StoreExistsError, match="replace it with --force"):
        mmreplay.export(arm, out, episodes=[12])
    assert mmreplay.export(arm, out, episodes=[12], force=True).format == name[2:]
    out.write_text("<!doctype html><!-- mine -->")
    with pytest.raises(mmreplay.StoreExistsError, match="even --force"):
        mmreplay.export(arm, out, episodes=[0], force=True)

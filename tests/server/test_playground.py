import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import unmask

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    context = browser.new_context(reduced_motion="reduce", permissions=["clipboard-read", "clipboard-write"])
    page, faults, fetched = context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: fetched.append(request.url))
    yield page
    context.close()
    assert not faults and all(url.startswith("http://127.0.0.1:") for url in fetched)


def written(page):
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("Done", timeout=30_000)
    return page.locator("#output").text_content()


def test_by_keyboard_a_span_is_blanked_filled_replayed_and_copied_as_a_command(
    page, serving, model, story_folder, cli, monkeypatch
):
    monkeypatch.chdir(story_folder.parent)  # The command gives the model's name, not its path.
    page.goto(serving(model, str(story_folder)))
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.type("-Mia's <script>alert(1)</script> lost her red ball")
    for _ in "red ball":
        page.keyboard.press("Shift+ArrowLeft")
    page.keyboard.press("Alt+b")
    expect(page.get_by_label("Fill")).to_be_checked()
    text = written(page)
    assert text.startswith("-Mia's <script>alert(1)</script> lost her ") and not page.locator("#output script").count()
    assert (
        page.locator("#output .written").first.evaluate("span => getComputedStyle(span).backgroundColor")
        != "rgba(0, 0, 0, 0)"
    )
    page.get_by_role("slider").press("Home")
    assert page.locator("#output .mask").count() and not page.locator("#output .written").count()
    page.keyboard.press("End")
    assert page.locator("#output").text_content() == text
    page.get_by_role("button", name="Copy command").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    assert cli(*shlex.split(page.evaluate("navigator.clipboard.readText()"))[1:])[:2] == (0, text + "\n")


def test_on_a_narrow_screen_a_span_is_kept_and_mistakes_are_shown(page, serving, reviewer):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(serving(reviewer, api_key="secret"))
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    page.locator("#text").fill("the soup was awful.")
    page.locator("#text").evaluate("text => text.setSelectionRange(4, 9)")
    page.get_by_role("button", name="Keep selection").click()
    page.locator("[name=label]").select_option("Happy")
    assert written(page) in {f"the soup was {word}." for word in ("good", "great", "lovely")}
    assert "--keep soup" in page.locator("#command").text_content()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.get_by_label("Fill").check()
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("There is no blank")


def test_it_offers_only_what_the_model_supports(page, serving, decoder_folders):
    page.goto(serving(unmask.load(decoder_folders["gpt2"], "cpu")))
    expect(page.get_by_label("Temperature")).to_be_visible()
    for absent in ("[value=fill]", "#blank", "#hold", "[name=steps]", "[name=ban]", "[name=label]", "[name=order]"):
        expect(page.locator(absent)).to_be_hidden()


def test_a_notebook_plays_the_history_and_ends_on_the_text(browser, model):
    [result] = results = model.fill("<b>Mia</b> lost her ___{3}.", seed=0)
    page = browser.new_page(java_script_enabled=False)
    page.set_content(results._repr_html_())
    expect(page.locator(".last")).to_be_visible()
    assert page.locator(".last").text_content() == result.text and not page.locator("b").count()
    assert "░" in page.locator(".step").first.text_content() and not page.locator(".step:visible").count()

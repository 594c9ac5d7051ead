"""Reading a page in Chromium."""

from selenium.webdriver.support.wait import WebDriverWait


def get_texts(chromium, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return chromium.execute_script(script, selector)


def wait_until(chromium, expression):
    WebDriverWait(chromium, 60, 0.05).until(
        lambda _: chromium.execute_script(f"return {expression}")
    )

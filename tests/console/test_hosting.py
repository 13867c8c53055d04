import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Proxy
from playwright.async_api import expect

from tests.console.browsing import button, card, tab
from tests.http.serving import client, serving

pytestmark = pytest.mark.browser


async def test_it_works_under_a_proxys_prefix(browser, service):
    async def forward(request):
        path, body = request.raw_path.removeprefix("/team"), await request.read()
        sent = {"headers": request.headers, "data": body or None, "allow_redirects": False}
        async with http.request(request.method, path, **sent) as answer:
            body = await answer.read()
        return web.Response(status=answer.status, headers=answer.headers, body=body)

    app = web.Application()
    app.router.add_route("*", "/team/{rest:.*}", forward)
    async with serving(service) as url, client(url) as http, Proxy(app) as proxy:
        prefix = str(proxy.make_url("/team"))
        async with tab(browser, prefix) as (page, faults):
            await page.goto(f"{prefix}/console#/playground")
            await button(page, "Run").click()
            await expect(card(page, "Output")).to_contain_text('"sum": 30')
    assert faults == []


async def test_a_browser_that_would_round_numbers_is_turned_away(visit):
    page = await visit()
    await page.add_init_script("delete JSON.rawJSON")
    await page.reload()
    await expect(page.get_by_role("alert")).to_contain_text("too old")
    await expect(page.locator("main button")).to_have_count(0)

// Takes Chromium through what a visitor does. See browser_test.go, whose app answers as each query asks.
import assert from 'node:assert/strict'
import { chromium } from 'playwright-core'

const [executablePath, edge] = process.argv.slice(2)
const [web, api, evil] = ['80-web', '81-web', '80-evil'].map((name) => `https://${name}.mesh.test`)
const elsewhere = 'https://elsewhere.test'

const browser = await chromium.launch({
  executablePath,
  args: [`--host-resolver-rules=MAP *.test ${edge}, MAP * ~NOTFOUND`, '--ignore-certificate-errors', '--disable-quic', '--disable-gpu', '--no-proxy-server'],
})

async function story(name, tell) {
  const context = await browser.newContext()
  context.setDefaultTimeout(90_000)
  try {
    await tell(await context.newPage())
  } catch (error) {
    console.error(name)
    throw error
  }
  await context.close()
}

const answering = (url, header) => `${url}/?set=${encodeURIComponent(header)}`
const cookiesAt = async (page, url) => {
  assert.equal((await page.goto(url)).status(), 200)
  return page.locator('#cookies').textContent()
}
async function follow(page, from, to) {
  await page.goto(from)
  await page.evaluate((to) => document.body.append(Object.assign(document.createElement('a'), { href: to, text: 'go' })), to)
  await page.getByText('go').click()
}

try {
  await story("no cookie in one sandbox's response reaches another", async (page) => {
    const domains = ['mesh.test', '.MESH.test', 'mesh.test; Domain=mesh.test', 'mesh%2etest', 'localhost']
    for (const [i, domain] of domains.entries()) await page.goto(answering(evil, `Set-Cookie: c${i}=1; Domain=${domain}`))
    assert.equal(await cookiesAt(page, `${web}/?sandmesh_token=secret`), '')
    assert.equal(await cookiesAt(page, evil), 'c0=1; c1=1; c2=1; c3=1; c4=1')
  })

  await story('Clear-Site-Data clears the cookies of its own app alone', async (page) => {
    await page.goto(answering(web, 'Set-Cookie: sid=1') + '&sandmesh_token=secret')
    await page.goto(answering(evil, 'Set-Cookie: own=1'))
    await page.goto(answering(evil, 'Clear-Site-Data: "cookies"'))
    assert.equal(await cookiesAt(page, evil), '')
    assert.equal(await cookiesAt(page, web), 'sid=1')
    await page.goto(answering(web, 'Clear-Site-Data: "*"'))
    assert.equal(await cookiesAt(page, web), '')
  })

  await story("a link does not replace the owner's cookie", async (page) => {
    await page.goto(`${web}/?sandmesh_token=secret`)
    await page.goto(`${web}/?sandmesh_token=l1nk`)
    assert.deepEqual((await page.context().cookies()).map((cookie) => cookie.value), ['secret'])
  })

  await story("a page POSTs JSON to its sandbox's other private port, and another sandbox's cannot", async (page) => {
    const post = () =>
      page.evaluate(async (url) => {
        const init = { method: 'POST', credentials: 'include', headers: { 'Content-Type': 'application/json' }, body: '{}' }
        return fetch(url, init).then((response) => response.status, () => 'blocked')
      }, answering(api, 'Access-Control-Allow-Origin: *'))
    await page.goto(`${api}/?sandmesh_token=secret`)
    await page.goto(`${web}/?sandmesh_token=secret`)
    assert.equal(await post(), 200)
    await page.goto(evil)
    assert.equal(await post(), 'blocked')
  })

  await story('a service worker locks nobody out, and lets no other sandbox in', async (page) => {
    await page.goto(`${web}/?sandmesh_token=secret`)
    await page.evaluate(() => navigator.serviceWorker.register('/worker.js').then(() => navigator.serviceWorker.ready))
    for (const from of [elsewhere, evil]) {
      for (const to of [`${web}/?sandmesh_token=l1nk`, web]) {
        await follow(page, from, to)
        await page.getByRole('heading', { name: new URL(web).host }).waitFor()
        assert.ok(await page.evaluate(() => !!navigator.serviceWorker.controller))
      }
    }
    await page.goto(evil)
    await page.evaluate((src) => new Promise((onload) => document.body.append(Object.assign(document.createElement('iframe'), { src, onload }))), `${web}/framed`)
    assert.equal(await page.frames()[1].locator('#cookies').count(), 0)
  })
  console.log('done')
} finally {
  await browser.close()
}
process.exit()

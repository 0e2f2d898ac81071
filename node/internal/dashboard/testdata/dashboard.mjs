// @ts-check
// Takes Chromium through what an operator does. browser_test.go sets up the mesh that it sees.
import assert from 'node:assert/strict'
import { chromium } from 'playwright-core'

const [executablePath, origin, token] = process.argv.slice(2)
const markup = '<b id=bold>bold</b>'
const uuid = '3f2b8c1e-9a4d-4e6f-b7a0-5c1d2e3f4a5b'

const browser = await chromium.launch({
  executablePath,
  args: ['--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1', '--disable-quic', '--disable-gpu', '--no-proxy-server'],
})
const page = await browser.newPage({ viewport: { width: 1280, height: 800 } })
page.setDefaultTimeout(90_000)
/** @type {Error[]} */
const errors = []
page.on('pageerror', (error) => errors.push(error))

/**
 * Waits until something that a selector finds is visible and has all the texts.
 * @param {string} selector
 * @param {...(string | RegExp)} texts
 */
const shows = (selector, ...texts) => texts.reduce((found, hasText) => found.filter({ hasText }), page.locator(selector)).first().waitFor()
/** @param {string} id */
const row = (id) => `#sandboxes tr[data-key="${id}"]`
/** @param {string} path */
const change = (path) => fetch(`${origin}/test/${path}`)

const stories = {
  async 'without a sign-in there is only the form'() {
    await page.goto(origin)
    await shows('#sign-in')
    assert.doesNotMatch(await page.content(), /box-\d/)
    await page.fill('#key', 'smk_of_a_project')
    await page.keyboard.press('Enter')
    await shows('#refusal', 'no project and no scopes')
    await page.goto(`${origin}/#token=${token}`)
    await shows(row('box-1'))
    assert.equal(page.url(), `${origin}/`)
  },

  async 'a lost node is named'() {
    await shows('#alerts', 'edge is not ready: it is tired', 'Entries of far-edge are missing: it is down.')
    await shows('#regions', '12.3 ms', 'lag 1,234', 'down', markup)
  },

  async 'long ids, many ports and long numbers are all shown at 1280 px'() {
    await shows(row(uuid), uuid, 'order=1234567890123456789')
    assert.equal(await page.locator(`${row(uuid)} .port a[href$="${uuid}.mesh.test"]`).count(), 5)
    const overflows = await page.evaluate(() => [document.documentElement, ...document.querySelectorAll('.card')].some((box) => box.scrollWidth > box.clientWidth))
    assert.equal(overflows, false)
  },

  async 'each port has its own access'() {
    await shows(row('app-down'), '80 private', '81 public')
  },

  async 'a broken sandbox is marked, and leads to the failing request'() {
    await shows(`${row('astray')} .state.bad`, 'no such worker')
    await shows(`${row(uuid)} .state.good`, 'running')
    await shows('#tallies', 'app-down', '502 port_closed', 'near-edge')
    await page.locator(`${row('app-down')} .state.bad`).click()
    await shows('#summary', 'failing', 'https://81-app-down.mesh.test')
    await shows('#egress', 'leak.example', 'refused')
    await shows('#egress tr', 'api.example', 'POST /chat 503', 'failed')
    await shows('#rate rect.failed')
    await shows('#sandbox-failures', `/%E2%80%AE${markup}`, /[^W]W{1,80}…/)
    assert.equal(await page.locator('#bold').count(), 0)
    await page.click('#more-failures')
    await page.locator('#failed .id a').click()
    await shows('#request', 'nothing listens')
  },

  async 'a request id leads to its sandbox, edge, hop and timings'() {
    await page.fill('#request-id', 'unheard-of')
    await page.keyboard.press('Enter')
    await shows('#request', 'No edge that answered remembers')
    await page.fill('#request-id', ' 5d0c1f6e ')
    await page.keyboard.press('Enter')
    await shows('#request', 'app-down', 'near-edge', '12.5 ms', '13.5 ms', markup)
    await shows('.hops li.bad', 'app', 'port 80')
    await page.goto(`${origin}/?failures`)
    await shows('#failed', '5d0c1f6e')
    await page.goto(`${origin}/?request=77aa`)
    await shows('#request', 'app-down', 'api.example', 'near-edge')
  },

  async 'the page of a deleted sandbox does not keep asking every worker'() {
    await page.goto(`${origin}/?sandbox=deleted`)
    await shows('#summary', 'No sandbox has this id now')
    let asked = 0
    page.on('request', (request) => (asked += Number(request.url().includes('kind=egress'))))
    for (let refreshes = 0; refreshes < 3; refreshes++) await page.waitForRequest(/limit=500/)
    assert.ok(asked <= 2, `it asked ${asked} more times`) // each of its two questions may have been answered before the row was
  },

  async 'Reload and Back keep the place'() {
    await page.goto(origin)
    await page.click('#next')
    await shows(row('box-7'), `note=${markup}`)
    await page.reload()
    await shows(row('box-7'))
    await page.fill('#search', 'https://80-box-12.mesh.test/path?sandmesh_token=hush')
    await shows('#sandbox-count', '1 of 101 match')
    assert.doesNotMatch(page.url(), /hush/)
    await page.reload()
    await shows('#sandbox-count', /^1 of/)
    await shows(row('box-12'))
    await page.goBack()
    await shows(row('box-7'))
    assert.equal(await page.inputValue('#search'), '')
  },

  async 'a last page that empties gives way to the one before'() {
    await page.click('#next')
    await shows(row('box-98'))
    await change('delete/box-98')
    await shows(row('box-7'))
    await page.click('#previous')
    await shows(row('app-down'))
  },

  async 'a selection and the focus outlast a refresh that moves their rows'() {
    await page.focus(`${row('box-10')} .name a`)
    await page.evaluate((cell) => getSelection()?.selectAllChildren(document.querySelectorAll(cell)[0]), `${row('box-10')} .name`)
    await change('delete/box-1')
    await page.locator(row('box-1')).waitFor({ state: 'detached' })
    assert.deepEqual(await page.evaluate(() => [getSelection()?.toString().trim(), document.activeElement?.textContent]), ['box-10', 'box-10'])
  },

  async 'a node that has stopped is not shown as up'() {
    await shows('#node-count .live', '1 of 2 nodes up')
    await change('stopped/true')
    await shows('#alerts', 'this page is out of date')
    await page.locator('#node-count .live').waitFor({ state: 'hidden' })
    await change('stopped/false')
    await shows('#node-count .live')
  },
}

try {
  for (const [name, tell] of Object.entries(stories)) {
    await tell().catch(async (error) => {
      console.error(`${name}\n${page.url()}\n${errors.join('\n')}\n${(await page.innerText('body')).slice(0, 3000)}`)
      throw error
    })
  }
  assert.deepEqual(errors, [])
  console.log('done')
} finally {
  await browser.close()
}

// Runs a Vite dev server and looks at it with Chromium. See browser_test.go.
// It prints the server's port, and waits for a line that says the port is published.
import assert from 'node:assert/strict'
import { once } from 'node:events'
import { mkdirSync, writeFileSync } from 'node:fs'
import { chromium } from 'playwright-core'
import { createServer } from 'vite'

const [executablePath, edge, privateURL] = process.argv.slice(2)
const origin = new URL(privateURL).origin

mkdirSync('app')
writeFileSync('app/index.html', '<!doctype html><p id="text"></p><script type="module" src="/main.js"></script>')
const edit = (text) =>
  writeFileSync('app/main.js', `document.querySelector('#text').textContent = '${text}'\nimport.meta.hot.accept()\n`)
edit('first')
const vite = await createServer({ root: 'app', cacheDir: 'cache', logLevel: 'error', server: { host: '127.0.0.1', port: 0 } })
await vite.listen()
console.log(vite.httpServer.address().port)
await once(process.stdin, 'data')

// This is the "Block third-party cookies" setting.
mkdirSync('profile/Default', { recursive: true })
writeFileSync('profile/Default/Preferences', JSON.stringify({ profile: { cookie_controls_mode: 1 } }))
const browser = await chromium.launchPersistentContext('profile', {
  executablePath,
  ignoreHTTPSErrors: true,
  args: [`--host-resolver-rules=MAP *.test ${edge}, MAP * ~NOTFOUND`, '--disable-quic', '--disable-gpu', '--no-proxy-server'],
})
browser.setDefaultTimeout(90_000)

// visit opens a page and checks that the app in it is replaced in place when its source changes.
async function visit(url, frameOf, before, after) {
  const page = await browser.newPage()
  const connected = page.waitForEvent('console', (message) => message.text() === '[vite] connected.')
  await page.goto(url)
  const frame = frameOf(page)
  await frame.getByText(before).waitFor()
  await connected
  assert.equal(frame.url(), origin + '/', 'the token has left the address')
  await frame.evaluate(() => (window.notReloaded = true))
  edit(after)
  await frame.getByText(after).waitFor()
  assert.equal(await frame.evaluate(() => window.notReloaded), true)
  return frame
}

try {
  const stranger = await browser.newPage()
  assert.equal((await stranger.goto(origin)).status(), 401)

  const embedded = await visit('https://listed.test', (page) => page.frames()[1], 'first', 'second')
  const cookies = await embedded.evaluate(() => {
    document.cookie = 'tracker=1; SameSite=None; Secure'
    return document.cookie
  })
  assert.equal(cookies, '', 'third-party cookies are blocked')
  assert.equal((await stranger.goto(origin)).status(), 401, 'the cookie stays in the partition of the embedding site')

  await stranger.goto('https://unlisted.test')
  await stranger.frames()[1].getByText('token_required').waitFor()

  await visit(privateURL, (page) => page.mainFrame(), 'second', 'third')
  console.log('done')
} finally {
  await browser.close()
  await vite.close()
}
process.exit()

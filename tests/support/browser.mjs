// The page in headless Chromium: $CHROMIUM, or the one on the PATH.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { after, before } from 'node:test';
import { chromium } from 'playwright-core';
import { waitUntil } from './server.mjs';

export const launchBrowser = () =>
  chromium.launch({
    executablePath: process.env.CHROMIUM ?? execFileSync('which', ['chromium'], { encoding: 'utf8' }).trim(),
    args: ['--disable-gpu', '--disable-quic'],
  });

// Starts one browser for the tests of a file. The returned function opens a view, and fails the test if the page
// throws, violates its content security policy or sends a request to another host.
export function startSharedBrowser(defaultServer) {
  let browser;
  before(async () => {
    browser = await launchBrowser();
  });
  after(() => browser.close());
  return async (t, view, { server = defaultServer, ...options } = {}) => {
    const page = await browser.newPage({ viewport: { width: 1300, height: 800 }, ...options });
    page.setDefaultTimeout(90000);
    const errors = [];
    page.on('pageerror', (error) => errors.push(error.stack));
    // A test's own server stops before its page closes.
    const isExpected = (text) => /status of 4/.test(text) || (server.process.killed && /Failed to load/.test(text));
    page.on('console', (line) => line.type() !== 'error' || isExpected(line.text()) || errors.push(line.text()));
    page.on('request', (request) => request.url().includes(`${server.url}/`) || errors.push(request.url()));
    t.after(async () => {
      await page.close();
      assert.deepEqual(errors, []);
    });
    await page.goto(`${server.url}/#${view}`);
    return page;
  };
}

export const waitForDrawing = (page) => page.locator('.stage[aria-busy=false] .canvas').waitFor();
export const locateNode = (page, name) => page.getByRole('treeitem', { name });
export const locateButton = (container, name) => container.getByRole('button', { name, exact: true });
export const locateSection = (page, name) => page.getByRole('region', { name, exact: true });
export const getQueryParameters = (page) => Object.fromEntries(new URLSearchParams(page.url().split('?')[1]));

// Waits until the selection is the node or group called `name`.
export const waitForSelection = (page, name) =>
  waitUntil(async () => (await page.locator('.panel > .name').allTextContents())[0] === name);

export async function searchGraph(page, text) {
  await page.keyboard.press('/');
  await page.keyboard.insertText(text);
  await page.keyboard.press('Enter');
}

export async function downloadFile(page, control) {
  const [download] = await Promise.all([page.waitForEvent('download'), control.click()]);
  return { name: download.suggestedFilename(), bytes: readFileSync(await download.path()) };
}

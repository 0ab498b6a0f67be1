// Pan and zoom. Both update one SVG transform, without rendering components again.
import { pointer, select } from 'd3-selection';
import { zoom, zoomIdentity, zoomTransform } from 'd3-zoom';
import { type Box, type Point, SIZES, type Size } from './scene';

const [MARGIN, HEADING_WIDTH, MIN_LEGIBLE_SCALE, MIN_TEXT_SCALE] = [24, 240, 0.75, 0.3];

export class Camera {
  readonly #zoom = zoom<SVGSVGElement, unknown>().scaleExtent([0.005, 4]).clickDistance(4);
  readonly #target;

  constructor(readonly svg: SVGSVGElement) {
    this.#zoom.filter((event) => (event.type === 'wheel' ? false : !event.button));
    this.#zoom.on('zoom', ({ transform }) => {
      svg.lastElementChild?.setAttribute('transform', transform);
      svg.classList.toggle('distant', transform.k < MIN_TEXT_SCALE);
    });
    this.#target = select(svg).call(this.#zoom).on('dblclick.zoom', null);
    svg.addEventListener('wheel', (event) => this.#onWheel(event), { passive: false });
  }

  // Graphs are tall, so the wheel scrolls. Browsers report a pinch as a wheel event with ctrlKey.
  #onWheel(event: WheelEvent): void {
    event.preventDefault();
    const step = Math.max(-30, Math.min(30, event.deltaY));
    if (event.ctrlKey || event.metaKey) this.#zoom.scaleBy(this.#target, 2 ** (-step / 80), pointer(event, this.svg));
    else this.panBy(-event.deltaX, -event.deltaY);
  }

  get #view() {
    const { x, y, k } = zoomTransform(this.svg);
    return { x, y, k, width: this.svg.clientWidth, height: this.svg.clientHeight };
  }

  #setTransform(x: number, y: number, k: number): void {
    this.#zoom.transform(this.#target, zoomIdentity.translate(x, y).scale(k));
  }

  // `dx` and `dy` are in screen pixels.
  panBy(dx: number, dy: number): void {
    const { x, y, k } = this.#view;
    this.#setTransform(x + dx, y + dy, k);
  }

  scaleBy(factor: number): void {
    this.#zoom.scaleBy(this.#target, factor);
  }

  // Pans so that a point that a new layout moved from `from` to `to` keeps its screen position.
  compensateMove(from: Point, to: Point): void {
    const { k } = this.#view;
    this.panBy((from.x - to.x) * k, (from.y - to.y) * k);
  }

  #computeFitScale(scene: Size): number {
    const { width, height } = this.#view;
    return Math.min(1.15, (width - MARGIN) / scene.width, (height - MARGIN) / scene.height);
  }

  fitScene(scene: Size): void {
    const [{ width, height }, k] = [this.#view, this.#computeFitScale(scene)];
    this.#setTransform((width - k * scene.width) / 2, (height - k * scene.height) / 2, k);
  }

  // Fits the whole scene if it is legible at that scale, and otherwise shows the area around `firstBox`.
  setInitialView(scene: Size, firstBox: Box): void {
    const { width } = this.#view;
    if (this.#computeFitScale(scene) >= MIN_LEGIBLE_SCALE) this.fitScene(scene);
    else
      this.#setTransform(width / 2 - (scene.width > width ? firstBox.x + firstBox.width / 2 : scene.width / 2), 0, 1);
    this.revealBox(firstBox);
  }

  // Moves `box`, or its header if it is open, into the viewport, unless it is already visible.
  revealBox(box: Box): void {
    const { x, y, k, width, height } = this.#view;
    const size = box.open ? { width: Math.min(box.width, HEADING_WIDTH), height: SIZES.header } : box;
    const targetScale = k < MIN_TEXT_SCALE ? 1 : k;
    const isInView = (offset: number, start: number, length: number, viewportLength: number) =>
      targetScale === k && offset + k * start >= 0 && offset + k * (start + length) <= viewportLength - MARGIN;
    const computeCentredOffset = (start: number, length: number, viewportLength: number) =>
      viewportLength / 2 - targetScale * (start + length / 2);
    const [isVisibleX, isVisibleY] = [isInView(x, box.x, size.width, width), isInView(y, box.y, size.height, height)];
    if (isVisibleX && isVisibleY) return;
    this.#setTransform(
      isVisibleX ? x : computeCentredOffset(box.x, size.width, width),
      isVisibleY ? y : Math.min(0, computeCentredOffset(box.y, size.height, height)),
      targetScale,
    );
  }
}

package mask

import "io"

// A Writer masks a stream, however it is cut into writes.
//
// It has to hold back the end of what it was given, since a value may continue
// in the next write. Holding only what looks like the start of a value would
// let a party that chooses the data learn the value byte by byte. So it holds
// whatever follows the last line end or other control character, up to a fixed
// amount. Event streams and logs therefore flow line by line. If a value itself
// holds control characters, only the fixed amount applies.
type Writer struct {
	masker *Masker
	to     io.Writer
	buf    []byte // unmasked: some bytes already sent, for context, then those held
	sent   int
	found  bool
}

// Writer returns a Writer that writes to w. Close it to write what it holds.
func (m *Masker) Writer(w io.Writer) *Writer { return &Writer{masker: m, to: w} }

// Write passes on as much of the stream as is known to be safe.
func (w *Writer) Write(p []byte) (int, error) {
	w.buf = append(w.buf, p...)
	reach, cut := w.masker.reach, w.sent
	// Waiting for twice the reach keeps small writes from costing a scan each.
	if len(w.buf)-w.sent >= 2*reach {
		cut = len(w.buf) - reach
	}
	if !w.masker.controls {
		for i := len(w.buf) - 1; i >= max(cut, len(w.buf)-len(p)); i-- {
			if isControl(rune(w.buf[i])) && !isWrap(w.buf, i) {
				cut = i + 1
				break
			}
		}
	}
	if err := w.release(cut); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Close writes what is held. It does not close the underlying writer. Do not
// call it on a stream that broke off: what is held may be most of a value.
func (w *Writer) Close() error {
	err := w.release(len(w.buf))
	clear(w.buf)
	w.buf, w.sent = nil, 0
	return err
}

// Found reports whether the stream held a value. It is final after Close.
func (w *Writer) Found() bool { return w.found }

func (w *Writer) release(cut int) error {
	if cut == w.sent {
		return nil
	}
	masked, found := w.masker.mask(w.buf)
	w.found = w.found || found
	_, err := w.to.Write(masked[w.sent:cut])
	drop := max(0, cut-w.masker.reach)
	w.buf, w.sent = w.buf[:copy(w.buf, w.buf[drop:])], cut-drop
	return err
}

package http

import (
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"strings"

	"abadge-sandbox/internal/mask"
)

var errEncoding = errors.New("it is compressed in a way that cannot be checked for the value")

// A response passes an upstream's answer to the command. With a masker it masks
// all of it: interim responses, headers, body and trailers.
type response struct {
	http.ResponseWriter
	conn   *gathered
	masker *mask.Masker
	body   *mask.Writer
}

func (r *response) mask(m *mask.Masker) { r.masker, r.body = m, m.Writer(r.ResponseWriter) }

// prepare decodes a body that came compressed, though none was asked for.
func (r *response) prepare(resp *http.Response) (err error) {
	if resp.ContentLength > 8*bufferSize {
		resp.Body = filling{resp.Body}
	}
	if r.masker == nil {
		return nil
	}
	r.maskHeader(resp.Header) // those of an upgrade bypass WriteHeader
	coding := strings.ToLower(strings.Join(resp.Header.Values("Content-Encoding"), ","))
	bodiless := resp.Request.Method == http.MethodHead || resp.StatusCode == http.StatusNotModified || resp.ContentLength == 0
	if coding == "" || coding == "identity" || bodiless {
		return nil
	}
	var decoded io.Reader
	switch coding {
	case "gzip", "x-gzip":
		decoded, err = gzip.NewReader(resp.Body)
	case "deflate":
		decoded, err = zlib.NewReader(resp.Body)
	default:
		return errEncoding
	}
	if err != nil {
		return errEncoding
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{decoded, resp.Body}
	resp.ContentLength = -1
	resp.Header.Del("Content-Encoding")
	resp.Header.Del("Content-Length")
	return nil
}

func (r *response) WriteHeader(status int) {
	if _, typed := r.Header()["Content-Type"]; !typed && status >= http.StatusOK {
		r.Header()["Content-Type"] = nil // or net/http would guess one
	}
	r.maskHeader(r.Header())
	r.ResponseWriter.WriteHeader(status)
}

func (r *response) Write(p []byte) (n int, err error) {
	r.conn.gather()
	if r.body != nil {
		n, err = r.body.Write(p)
	} else {
		n, err = r.ResponseWriter.Write(p)
	}
	return n, errors.Join(err, r.conn.send())
}

// Unwrap lets the proxy flush and hijack.
func (r *response) Unwrap() http.ResponseWriter { return r.ResponseWriter }

// finish follows a complete body.
func (r *response) finish() {
	if r.body != nil {
		_ = r.body.Close()
	}
	r.maskHeader(r.Header()) // now the trailers
}

func (r *response) maskHeader(header http.Header) {
	if r.masker == nil {
		return
	}
	for name, values := range header {
		// Parsing has changed the case of the name; the masker knows each value
		// in lower case too.
		if r.masker.Contains([]byte(strings.ToLower(name))) {
			delete(header, name)
		}
		for i, value := range values {
			if name == "Trailer" {
				value = strings.ToLower(value)
			}
			values[i] = string(r.masker.Mask([]byte(value)))
		}
	}
}

package http

import (
	"bufio"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

// echo returns the request's credential in the way that the path names.
func echo(w http.ResponseWriter, req *http.Request) {
	value := strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")
	compressed := func(coding string, z io.WriteCloser) {
		w.Header().Set("Content-Encoding", coding)
		fmt.Fprint(z, value)
		z.Close()
	}
	switch req.URL.Path {
	case "/plain":
		fmt.Fprint(w, value)
	case "/base64":
		fmt.Fprint(w, base64.StdEncoding.EncodeToString([]byte("Bearer "+value)))
	case "/header":
		w.Header().Set("X-Echo", value)
	case "/name":
		w.Header().Set("X-"+value, "1")
	case "/redirect":
		http.Redirect(w, req, "https://other.test/?t="+value, http.StatusFound)
	case "/hints":
		w.Header().Set("Link", value)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Del("Link")
	case "/trailer":
		w.Header().Set("Trailer", "X-Echo, X-"+value)
		w.(http.Flusher).Flush()
		w.Header().Set("X-Echo", value)
		w.Header().Set("X-"+value, "1")
	case "/gzip":
		compressed("gzip", gzip.NewWriter(w))
	case "/deflate":
		compressed("deflate", zlib.NewWriter(w))
	case "/brotli":
		compressed("br", gzip.NewWriter(w))
	case "/range":
		http.ServeContent(w, req, "", time.Time{}, strings.NewReader(value))
	case "/split", "/broken":
		for _, c := range value[:len(value)-1] {
			fmt.Fprintf(w, "%c", c)
			w.(http.Flusher).Flush()
		}
		if req.URL.Path == "/broken" {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprint(w, value[len(value)-1:])
	case "/garbage":
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			fmt.Fprintln(conn, value)
			conn.Close()
		}
	}
}

func TestEchoesAreMasked(t *testing.T) {
	stars := strings.Repeat("*", len(token))
	for _, adjust := range [][]func(*rig){nil, {withHTTP2}} {
		r := newRig(t, anyPath, echo, adjust...)
		for path, want := range map[string]string{
			"/plain": stars, "/base64": "QmVhcmVyI" + stars, "/header": "X-Echo: " + stars, "/name": "200 OK",
			"/redirect": "Location: https://other.test/?t=" + stars, "/hints": "Link: " + stars, "/trailer": "X-Echo: " + stars,
			"/gzip": stars, "/deflate": stars, "/brotli": "withheld", "/range": stars, "/split": stars, "/broken": "", "/garbage": "HTTP/1.1",
		} {
			answer := r.raw("GET "+path, bearer, "Accept-Encoding: gzip, br", "Range: bytes=0-20")
			if !strings.Contains(answer, want) || strings.Contains(strings.ToLower(answer), strings.ToLower(token[:10])) {
				t.Errorf("%s: got %s", path, answer)
			}
			if got := r.last().Header; got.Get("Authorization") != "Bearer "+token || got.Get("Accept-Encoding") != "identity" {
				t.Errorf("%s: the upstream got %v", path, got)
			}
		}
		if _, err := io.ReadAll(r.send("GET", "/broken", nil).Body); err == nil {
			t.Error("a body that broke off looks complete")
		}
	}
}

func TestLargeFileIsMaskedAcrossBuffers(t *testing.T) {
	file := strings.Repeat(strings.Repeat("x", 1001)+token, 9*bufferSize/1000)
	r := newRig(t, anyPath, func(w http.ResponseWriter, req *http.Request) {
		http.ServeContent(w, req, "", time.Time{}, strings.NewReader(file))
	})
	if text(r.send("GET", "/", nil)) != strings.ReplaceAll(file, token, strings.Repeat("*", len(token))) {
		t.Error("the file differs in more or less than the value")
	}
}

func TestEventsArriveOneByOne(t *testing.T) {
	for _, adjust := range [][]func(*rig){nil, {withHTTP2}} {
		next := make(chan string)
		r := newRig(t, anyPath, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			w.(http.Flusher).Flush()
			for data := range next {
				fmt.Fprintf(w, "data: %s\n\n", data)
				w.(http.Flusher).Flush()
			}
		}, adjust...)
		events := bufio.NewReader(r.send("GET", "/", nil).Body)
		for data, want := range map[string]string{"hello": "hello", token: strings.Repeat("*", len(token))} {
			next <- data
			if got := must(events.ReadString('\n')) + must(events.ReadString('\n')); got != "data: "+want+"\n\n" {
				t.Errorf("got %q", got)
			}
		}
		close(next)
	}
}

package aws

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/mask"
)

// An outage is a failure that a client may take for passing, unlike a refusal.
type outage struct{ error }

// An upstream is one connection, made when needed. It never repeats a request,
// as an http.Transport would.
type upstream struct {
	host broker.Host
	dest string
	conn *http.ClientConn
}

func (u *upstream) authority() string { return strings.TrimSuffix(u.dest, ":443") }

func (u *upstream) close() {
	if u.conn != nil {
		u.conn.Close()
		u.conn = nil
	}
}

func (u *upstream) send(req *http.Request) (*http.Response, error) {
	if u.conn == nil || u.conn.Reserve() != nil {
		u.close()
		name, _, _ := net.SplitHostPort(u.dest)
		transport := &http.Transport{
			DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return u.host.Dial(ctx, u.dest) },
			TLSClientConfig:        u.host.TLS(name),
			TLSHandshakeTimeout:    30 * time.Second,
			ExpectContinueTimeout:  time.Second,
			DisableCompression:     true,
			MaxResponseHeaderBytes: broker.MaxHeaderBytes,
		}
		var err error
		u.conn, err = transport.NewClientConn(req.Context(), "https", u.dest)
		if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			return nil, fmt.Errorf("the certificate of %s is not trusted: %w", u.dest, bad.Err)
		} else if err != nil {
			return nil, outage{fmt.Errorf("cannot reach %s: %w", u.dest, err)}
		}
	}
	res, err := u.conn.RoundTrip(req)
	if errors.Is(err, errChunk) {
		return nil, errChunk
	} else if err != nil { // which may quote the upstream
		return nil, outage{fmt.Errorf("%s gave no answer; the outcome is unknown", u.dest)}
	}
	return res, nil
}

func dropHopHeaders(h http.Header) {
	for _, name := range []string{"Connection", "Keep-Alive", "Proxy-Authorization", "Proxy-Connection", "Te", "Trailer"} {
		h.Del(name)
	}
}

// writeResponse passes res on, masked. Lengths hold, which clients check.
func writeResponse(w http.ResponseWriter, res *http.Response, service string, masker *mask.Masker) error {
	// No compression was asked for. An S3 object has the encoding it was stored with.
	encoding, stored := strings.Join(res.Header["Content-Encoding"], ","), isS3(service) && res.StatusCode < http.StatusBadRequest
	if encoding != "" && encoding != "identity" && !stored {
		return errors.New("the request was carried out, but its answer is compressed and cannot be masked")
	}
	dropHopHeaders(res.Header)
	w.Header()["Content-Type"] = nil // or net/http would guess one
	for name, values := range res.Header {
		if masker.Contains([]byte(strings.ToUpper(name))) || masker.Contains([]byte(strings.ToLower(name))) {
			continue
		}
		// Some SDKs take the keys of an object's metadata from the header's case.
		if strings.HasPrefix(name, "X-Amz-Meta-") {
			name = strings.ToLower(name)
		}
		for _, value := range values {
			w.Header()[name] = append(w.Header()[name], string(masker.Mask([]byte(value))))
		}
	}
	w.WriteHeader(res.StatusCode)
	var to io.Writer = w
	if res.ContentLength < 0 {
		to = flushing{w}
	}
	body := masker.Writer(to)
	if _, err := io.Copy(body, res.Body); err != nil {
		panic(http.ErrAbortHandler) // so that the client does not take a part for the whole
	}
	_ = body.Close()
	return nil
}

// flushing lets an event stream flow.
type flushing struct{ w http.ResponseWriter }

func (f flushing) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	return n, errors.Join(err, http.NewResponseController(f.w).Flush())
}

// writeError answers in the form that the service's clients can show.
func writeError(w http.ResponseWriter, req *http.Request, service string, err error, message string) {
	status, code := http.StatusForbidden, "AccessDenied"
	if _, ok := errors.AsType[outage](err); ok {
		status, code = http.StatusBadGateway, "BadGateway"
	}
	kind, body := "text/xml", "<Error><Code>"+code+"</Code><Message>"+html.EscapeString(message)+"</Message></Error>"
	switch {
	case isS3(service) || service == "" && strings.Contains(req.Host, "s3"):
	case service == "ec2":
		body = "<Response><Errors>" + body + "</Errors></Response>"
	case isForm(req) || req.URL.Query().Has("Action") || service == "route53" || service == "cloudfront":
		body = "<ErrorResponse>" + body + "</ErrorResponse>"
	default:
		text, _ := json.Marshal(map[string]string{"__type": code, "message": message})
		kind, body = "application/json", string(text)
	}
	w.Header().Set("Content-Type", kind)
	w.Header().Set("X-Amzn-Errortype", code)
	w.WriteHeader(status)
	_, _ = io.WriteString(w, body)
}

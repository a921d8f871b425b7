// Package aws brokers AWS's APIs. The sandbox signs with stand-in keys. The
// keeper checks that signature and the grant's region and services, and signs
// again with the item's keys or with a role that it assumes itself.
//
// Of the SDK it uses only the signer, which reads no environment, file or
// metadata service.
package aws

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/policy/protocol"
)

// A body whose hash the client does not give has to be held to be signed. Only
// one request of a run at a time may hold more than smallBody.
const (
	smallBody = 256 << 10
	maxBody   = 72 << 20 // Lambda's largest archive, in base64
)

// A Broker serves one aws grant for one run.
type Broker struct {
	rules       *protocol.AWS
	host        broker.Host
	sessionName string
	now         func() time.Time
	large       chan struct{}

	mu      sync.Mutex
	current *identity
}

// New returns a broker for an api_key item. A role's sessions are named after agent.
func New(rules *protocol.AWS, agent string, host broker.Host) (*Broker, error) {
	if len(host.Fields["key_id"].Reveal()) == 0 || len(host.Fields["key_secret"].Reveal()) == 0 {
		return nil, errors.New("an aws grant needs an item with the fields key_id and key_secret")
	}
	b := &Broker{rules: rules, host: host, sessionName: "abadge-sandbox", now: time.Now, large: make(chan struct{}, 1)}
	if protocol.Only(agent, "._-") {
		b.sessionName = fmt.Sprintf("%.64s", b.sessionName+"-"+agent)
	}
	return b, nil
}

// Setup gives the one stand-in as both keys, so that {standin} can be either.
func (b *Broker) Setup() broker.Setup {
	return broker.Setup{
		Destinations: b.rules.Destinations(),
		Env: map[string]string{
			"AWS_ACCESS_KEY_ID":               b.host.StandIn,
			"AWS_SECRET_ACCESS_KEY":           b.host.StandIn,
			"AWS_REGION":                      b.rules.Region,
			"AWS_DEFAULT_REGION":              b.rules.Region,
			"AWS_STS_REGIONAL_ENDPOINTS":      "regional",
			"AWS_EC2_METADATA_DISABLED":       "true",
			"AWS_DISABLE_REQUEST_COMPRESSION": "true",
			"AWS_CA_BUNDLE":                   broker.CABundle,
		},
	}
}

// Serve implements broker.Broker.
func (b *Broker) Serve(ctx context.Context, conn net.Conn, dest string) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	name, _, _ := net.SplitHostPort(dest)
	to := &upstream{host: b.host, dest: cmp.Or(b.rules.Server, dest)}
	defer to.close()
	config := &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return b.host.Certificate(name) }}
	broker.ServeHTTP(ctx, tls.Server(conn, config), func(w http.ResponseWriter, req *http.Request) {
		x := &exchange{Broker: b, req: req, dest: dest, name: name, to: to}
		defer x.release()
		if err := x.forward(w); err != nil {
			writeError(w, req, x.service, err, b.host.Refuse(x.event(), err))
		}
	})
}

// An exchange is one request of the sandbox.
type exchange struct {
	*Broker
	claim
	req        *http.Request
	dest, name string // that the sandbox dialled
	to         *upstream
	operation  string
	holdsLarge bool
}

func (x *exchange) event() broker.Event {
	action := cmp.Or(x.operation, x.req.Method+" "+x.req.URL.EscapedPath())
	return broker.Event{Protocol: "aws", Dest: x.dest, Action: strings.TrimSpace(x.service + " " + action)}
}

// forward returns an error only if it has written nothing.
func (x *exchange) forward(w http.ResponseWriter) error {
	out, payloadHash, err := x.admit()
	if err != nil {
		return err
	}
	if err := x.host.Allow(x.event()); err != nil {
		return err
	}
	id, err := x.identity(out.Context())
	if err != nil {
		return err
	}
	if err := sign(out, id.Credentials, x.scope, payloadHash, x.now()); err != nil {
		return err
	}
	res, err := x.to.send(out)
	x.release()
	if err != nil {
		return err
	}
	defer res.Body.Close()
	return writeResponse(w, res, x.service, id.masker)
}

// admit judges the request, and returns the one to sign and send.
func (x *exchange) admit() (out *http.Request, payloadHash string, err error) {
	req := x.req
	if x.claim, err = parseClaim(req); err != nil {
		return nil, "", err
	}
	if host, _ := protocol.ParseDest(req.Host, "443"); host != x.dest || req.TLS.ServerName != "" && !strings.EqualFold(req.TLS.ServerName, x.name) {
		return nil, "", errors.New("the address dialled, the TLS server name and the Host header must agree")
	}
	if req.Method == http.MethodTrace || req.Method == http.MethodConnect || req.Header["Upgrade"] != nil {
		return nil, "", errors.New("TRACE, CONNECT and upgrades are never allowed")
	}
	if x.keyID != x.host.StandIn {
		return nil, "", errStandIn
	}
	if err := checkScope(x.rules, x.scope); err != nil {
		return nil, "", err
	}
	u := signedURL(req.URL, x.service)
	u.Host = x.to.authority()
	if x.dest != x.rules.Server {
		bucket, err := checkHost(x.rules, x.name, x.scope)
		if err != nil {
			return nil, "", err
		}
		// An endpoint has one name, so it needs the bucket in the path.
		if x.rules.Server != "" && isS3(x.service) && bucket != "" {
			u.Path, u.RawPath = "/"+bucket+u.Path, "/"+bucket+u.RawPath
		}
	}

	out = (&http.Request{Method: req.Method, URL: u, Header: req.Header.Clone(), Body: req.Body, ContentLength: req.ContentLength}).WithContext(req.Context())
	var body []byte
	if payloadHash = req.Header.Get(hashHeader); payloadHash == "" || isForm(req) || isIdentity(x.service) {
		if body, err = x.readBody(); err != nil {
			return nil, "", err
		}
		// A chunked form would be judged as other text than the service reads.
		if strings.HasPrefix(payloadHash, "STREAMING-") {
			return nil, "", errors.New("unsupported signing mode: a streamed form")
		}
		payloadHash = cmp.Or(payloadHash, hashOf(body))
		// Unlike a bytes.Reader, this lets go of the body once it has been sent.
		out.Body, out.ContentLength = io.NopCloser(&net.Buffers{body}), int64(len(body))
	}
	if out.ContentLength == 0 {
		out.Body = http.NoBody
	}
	if x.operation, err = operation(req, x.service, body); err != nil {
		return nil, "", err
	}
	if !x.verify(req, payloadHash, x.host.StandIn) {
		return nil, "", errStandIn
	}
	dropHopHeaders(out.Header)
	for _, name := range []string{"Authorization", "X-Amz-Date", "X-Amz-Security-Token", "Accept-Encoding"} {
		out.Header.Del(name)
	}
	if isIdentity(x.service) && len(body) > 0 {
		out.Header.Set("Content-Type", formType) // as it was judged
	}
	return out, payloadHash, nil
}

var errStandIn = errors.New("the request is not signed with this run's stand-in, which is in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")

func (x *exchange) readBody() ([]byte, error) {
	tooLarge := fmt.Errorf("a body with no %s header is limited to %d MiB", hashHeader, maxBody>>20)
	if x.req.ContentLength > maxBody {
		return nil, tooLarge
	}
	body, err := io.ReadAll(io.LimitReader(x.req.Body, smallBody))
	if err == nil && len(body) == smallBody {
		select {
		case x.large <- struct{}{}:
			x.holdsLarge = true
		case <-x.req.Context().Done():
			return nil, x.req.Context().Err()
		}
		body, err = io.ReadAll(io.LimitReader(io.MultiReader(bytes.NewReader(body), x.req.Body), maxBody+1))
	}
	if len(body) > maxBody {
		return nil, tooLarge
	}
	return body, err
}

func (x *exchange) release() {
	if x.holdsLarge {
		x.holdsLarge = false
		<-x.large
	}
}

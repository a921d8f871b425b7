package aws

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/smithy-go/encoding/httpbinding"

	"abadge-sandbox/internal/policy/protocol"
)

const (
	algorithm   = "AWS4-HMAC-SHA256"
	hashHeader  = "X-Amz-Content-Sha256"
	signedChunk = "STREAMING-" + algorithm + "-PAYLOAD"
)

// A scope is what a signature is good for.
type scope struct{ day, region, service string }

func (s scope) String() string { return s.day + "/" + s.region + "/" + s.service + "/aws4_request" }

// A claim is a request's Authorization header.
type claim struct {
	scope
	keyID, headers, signature string
}

// parseClaim names the signing mode if it is not one that can be signed again.
func parseClaim(req *http.Request) (claim, error) {
	scheme, rest, _ := strings.Cut(req.Header.Get("Authorization"), " ")
	parts := map[string]string{}
	for part := range strings.SplitSeq(rest, ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(part), "=")
		parts[name] = value
	}
	c := claim{headers: parts["SignedHeaders"], signature: parts["Signature"]}
	credential := strings.Split(parts["Credential"], "/")
	if len(credential) == 5 && protocol.Only(credential[2], "-") && protocol.Only(credential[3], "-") {
		c.keyID, c.scope = credential[0], scope{credential[1], credential[2], credential[3]}
	}

	var mode string
	switch query, hash := req.URL.Query(), req.Header.Get(hashHeader); {
	case query.Has("X-Amz-Signature") || query.Has("X-Amz-Credential"):
		mode = "a presigned URL"
	case scheme == "AWS" || query.Has("AWSAccessKeyId"):
		mode = "Signature Version 2"
	case scheme == "AWS4-ECDSA-P256-SHA256":
		mode = "SigV4A (AWS4-ECDSA-P256-SHA256)"
	case scheme == "Bearer":
		mode = "a bearer token"
	case scheme == "":
		mode = "an unsigned request"
	case scheme != algorithm || c.keyID == "":
		return c, errors.New("the Authorization header is not a SigV4 signature")
	case strings.HasPrefix(hash, "STREAMING-") && !signsChunks(hash) && hash != "STREAMING-UNSIGNED-PAYLOAD-TRAILER":
		mode = fmt.Sprintf("%.64q", hash)
	default:
		return c, nil
	}
	return c, errors.New("unsupported signing mode: " + mode)
}

func signsChunks(hash string) bool { return hash == signedChunk || hash == signedChunk+"-TRAILER" }

// verify reports whether req was signed with secretKey. The SDK cannot do this,
// because it picks the headers to sign for itself.
func (c claim) verify(req *http.Request, payloadHash, secretKey string) bool {
	uri := signedURL(req.URL, c.service).EscapedPath()
	if !isS3(c.service) {
		uri = httpbinding.EscapePath(uri, false)
	}
	var query []string
	for name, values := range req.URL.Query() {
		for _, value := range values {
			// A space sorts before any escaped text, so names order first.
			query = append(query, httpbinding.EscapePath(name, true)+" "+httpbinding.EscapePath(value, true))
		}
	}
	slices.Sort(query)
	lines := []string{req.Method, uri, strings.ReplaceAll(strings.Join(query, "&"), " ", "=")}
	for name := range strings.SplitSeq(c.headers, ";") {
		values := req.Header.Values(name)
		switch name {
		case "host":
			values = []string{req.Host}
		case "transfer-encoding":
			values = req.TransferEncoding
		}
		lines = append(lines, name+":"+strings.Join(strings.Fields(strings.Join(values, ",")), " "))
	}
	canonical := strings.Join(append(lines, "", c.headers, payloadHash), "\n")
	want := c.sign(c.key(secretKey), algorithm, req.Header.Get("X-Amz-Date"), hashOf([]byte(canonical)))
	return hmac.Equal([]byte(want), []byte(c.signature))
}

// signedURL returns u as it is signed: every service but S3 cleans the path.
func signedURL(u *url.URL, service string) *url.URL {
	raw := u.EscapedPath()
	if !isS3(service) {
		slash := strings.HasSuffix(raw, "/")
		if raw = path.Clean("/" + raw); slash && raw != "/" {
			raw += "/"
		}
	}
	decoded, _ := url.PathUnescape(raw)
	return &url.URL{Scheme: "https", Path: decoded, RawPath: raw, RawQuery: u.RawQuery}
}

// sign signs req, and its body as it is read if that is in signed chunks.
func sign(req *http.Request, creds aws.Credentials, s scope, payloadHash string, now time.Time) error {
	err := v4.NewSigner().SignHTTP(req.Context(), creds, req, payloadHash, s.service, s.region, now,
		func(o *v4.SignerOptions) { o.DisableURIPathEscaping = isS3(s.service) })
	if err == nil && signsChunks(payloadHash) {
		_, seed, _ := strings.Cut(req.Header.Get("Authorization"), "Signature=")
		s.day = now.UTC().Format("20060102")
		req.Body = signChunks(req.Body, s, s.key(creds.SecretAccessKey), req.Header.Get("X-Amz-Date"), seed)
	}
	return err
}

func (s scope) key(secretKey string) []byte {
	key := []byte("AWS4" + secretKey)
	for part := range strings.SplitSeq(s.String(), "/") {
		key = mac(key, part)
	}
	return key
}

func (s scope) sign(key []byte, kind, timestamp string, lines ...string) string {
	return hex.EncodeToString(mac(key, kind+"\n"+timestamp+"\n"+s.String()+"\n"+strings.Join(lines, "\n")))
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

func hashOf(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

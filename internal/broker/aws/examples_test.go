package aws

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"abadge-sandbox/internal/broker/brokertest"
)

// The requests, keys and signatures in this file are Amazon Web Services' own:
// the Signature Version 4 test suite, as in github.com/awslabs/aws-c-auth
// (Apache License 2.0), and the examples in the Amazon S3 API Reference.

type signer struct {
	keyID, secret, service, timestamp string
}

var (
	suite = signer{"AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", "service", "20150830T123600Z"}
	s3    = signer{"AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "s3", "20130524T000000Z"}
)

// check signs a request as the keeper does, expects the published signature,
// and has it verified as a sandbox's would be. It returns the body to be sent.
func (s signer) check(t *testing.T, line, headers, body, want string) io.Reader {
	t.Helper()
	req, err := http.ReadRequest(bufio.NewReader(strings.NewReader(line + " HTTP/1.1\n" + headers + "\n\n" + body)))
	brokertest.Check(t, err)
	now, err := time.Parse("20060102T150405Z", s.timestamp)
	brokertest.Check(t, err)
	hash := req.Header.Get(hashHeader)
	if hash == "" {
		hash = hashOf([]byte(body))
	}
	out := req.Clone(t.Context())
	out.URL, out.Body = signedURL(req.URL, s.service), io.NopCloser(iotest.HalfReader(strings.NewReader(body)))
	creds := aws.Credentials{AccessKeyID: s.keyID, SecretAccessKey: s.secret, SessionToken: req.Header.Get("X-Amz-Security-Token")}
	brokertest.Check(t, sign(out, creds, scope{region: "us-east-1", service: s.service}, hash, now))
	req.Header = out.Header
	c, err := parseClaim(req)
	if err != nil || c.signature != want {
		t.Errorf("%s: signed %s (%v), want %s", line, c.signature, err, want)
	}
	if !c.verify(req, hash, s.secret) || c.verify(req, hash, s.secret+"x") {
		t.Errorf("%s: verified wrongly", line)
	}
	return out.Body
}

func TestPublishedSuite(t *testing.T) {
	const unreserved = "-._~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	for _, c := range []struct{ line, headers, body, want string }{
		{"GET /", "", "", "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"},
		{"GET /example1/example2/../..", "", "", "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"},
		{"GET //example//", "", "", "9a624bd73a37c9a373b5312afbebe7a714a789de108f0bdfe846570885f57e84"},
		{"GET /" + unreserved, "", "", "07ef7494c76fa4850883e2b006601f940f8a34d404d0cfa977f52a65bbf5f24f"},
		{"GET /?Param2=value2&Param1=value1", "", "", "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500"},
		{"GET /?Param-3=Value3&Param=Value2&%E1%88%B4=Value1", "", "", "371d3713e185cc334048618a97f809c9ffe339c62934c032af5a0e595648fcac"},
		{"GET /?" + unreserved + "=" + unreserved, "", "", "9c3e54bfcdf0b19771a7f523ee5669cdf59bc7cc0884027167c21bb143a40197"},
		{"GET /?ሴ=bar", "", "", "2cdec8eed098649ff3a119c94853b13c643bcf08f8b0a1d91e12c9027818dd04"},
		{"POST /?Param1=value1", "", "", "28038455d6de14eafc1f9222cf5aa6f1a96197d7deb8263271d420d138af7f11"},
		{"GET /", "\nMy-Header1:value2\nMy-Header1:value2\nMy-Header1:value1", "", "c9d5ea9f3f72853aea855b47ea873832890dbdd183b4468f858259531a5138ea"},
		{"GET /", "\nMy-Header1:value4\nMy-Header1:value1\nMy-Header1:value3\nMy-Header1:value2", "", "08c7e5a9acfcfeb3ab6b2185e75ce8b1deb5e634ec47601a50643f830c755c01"},
		{"GET /", "\nMy-Header1: value1\nMy-Header2: \"a   b   c\"", "", "acc3ed3afb60bb290fc8d2dd0098b9911fcaa05412b367055dee359757a9c736"},
		{"GET /", "\nX-Amz-Security-Token:6e86291e8372ff2a2260956d9b8aae1d763fbf315fa00fa31553b73ebf194267", "", "07ec1639c89043aa0e3e2de82b96708f198cceab042d4a97044c66dd9f74e7f8"},
		{
			"POST /", "\nContent-Type:" + formType + "\nContent-Length:13\nx-amz-content-sha256:9095672bbd1f56dfc5b65f3e153adc8731a4a654192329106275f4c7b24d0b6e",
			"Param1=value1", "d3875051da38690788ef43de4db0d8f280229d82040bfac253562e56c3f20e0b",
		},
	} {
		suite.check(t, c.line, "Host:example.amazonaws.com"+c.headers, c.body, c.want)
	}
}

func TestPublishedS3Examples(t *testing.T) {
	bucket := "Host:examplebucket.s3.amazonaws.com\nx-amz-content-sha256:" + hashOf(nil)
	s3.check(t, "GET /test.txt", bucket+"\nRange:bytes=0-9", "", "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41")
	s3.check(t, "GET /?max-keys=2&prefix=J", bucket, "", "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7")

	const upload = "Host:s3.amazonaws.com\nx-amz-storage-class:REDUCED_REDUNDANCY\nContent-Encoding:aws-chunked\n" +
		"x-amz-decoded-content-length:66560\nx-amz-content-sha256:" + signedChunk
	chunks := "10000;chunk-signature=%s\r\n" + strings.Repeat("a", 65536) + "\r\n400;chunk-signature=%s\r\n" + strings.Repeat("a", 1024) + "\r\n0;chunk-signature=%s\r\n"
	for _, c := range []struct {
		headers, format, seed string
		signatures            []any
	}{
		{"\nContent-Length:66824", chunks + "\r\n", "4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9", []any{
			"ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
			"0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
			"b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9",
		}},
		{
			"-TRAILER\nx-amz-trailer:x-amz-checksum-crc32c", chunks + "x-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:%s\r\n\r\n",
			"106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e", []any{
				"b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2",
				"1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
				"2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992",
				"d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435",
			},
		},
	} {
		body := strings.ReplaceAll(c.format, "%s", strings.Repeat("0", 64))
		got, err := io.ReadAll(s3.check(t, "PUT /examplebucket/chunkObject.txt", upload+c.headers, body, c.seed))
		if err != nil || string(got) != fmt.Sprintf(c.format, c.signatures...) {
			t.Errorf("got %v and %q", err, bytes.ReplaceAll(got, []byte("aaaa"), nil))
		}
	}
}

func FuzzChunks(f *testing.F) {
	line := ";chunk-signature=" + strings.Repeat("0", 64) + "\r\n"
	for _, body := range []string{
		"", "2" + line + "ab\r\n0" + line + "\r\n", "2" + line + "a", "2" + line + "ab\r\n", "ffffffff" + line, "2\r\nab\r\n",
		"0" + line + "x-amz-trailer-signature:", "0" + line + strings.Repeat("x", maxTrailer),
	} {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		got, err := io.ReadAll(signChunks(io.NopCloser(strings.NewReader(body)), scope{}, nil, "", ""))
		if err == nil && (len(got) != len(body) || !strings.Contains(body, "0;chunk-signature=")) || err != nil && !errors.Is(err, errChunk) {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

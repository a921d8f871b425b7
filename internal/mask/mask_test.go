package mask

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"html"
	"io"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/secret"
)

const token = "tok_9fQ2xL7vB4nM1cZ8kR5tY3wE6uH0aS2dG7jP"

func masker(value string) *Masker { return New(secret.New([]byte(value))) }

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(b)
	return b
}

func wrap(text string, width int, end string) string {
	var b strings.Builder
	for line := range slices.Chunk([]byte(text), width) {
		b.WriteString(string(line) + end)
	}
	return b.String()
}

func stream(m *Masker, data []byte, size int) ([]byte, bool) {
	var out bytes.Buffer
	w := m.Writer(&out)
	for chunk := range slices.Chunk(data, size) {
		_, _ = w.Write(chunk)
	}
	_ = w.Close()
	return out.Bytes(), w.Found()
}

func encodings(value string) map[string]string {
	quoted, _ := json.Marshal(value)
	all := map[string]string{
		"plain": value,
		"query": url.QueryEscape(value),
		"path":  url.PathEscape(value),
		"html":  html.EscapeString(value),
		"hex":   hex.EncodeToString([]byte(value)),
		"HEX":   fmt.Sprintf("%X", value),
		"xxd":   wrap(hex.EncodeToString([]byte("token: "+value)), 60, "\n"),
	}
	if strings.ToValidUTF8(value, "") == value {
		all["json"] = string(quoted)
	}
	for lead := range 3 {
		in := []byte(strings.Repeat("x", 39+lead) + value + "tail")
		std := base64.StdEncoding.EncodeToString(in)
		all[fmt.Sprint("base64+", lead)] = std
		all[fmt.Sprint("base64url+", lead)] = base64.RawURLEncoding.EncodeToString(in)
		all[fmt.Sprint("mime+", lead)] = wrap(std, 76, "\r\n")
		all[fmt.Sprint("pem+", lead)] = wrap(std, 64, "\n")
		if len(value) <= maxNested {
			all[fmt.Sprint("base64 in a query+", lead)] = url.QueryEscape(std)
		}
	}
	return all
}

func TestEveryEncodingIsMaskedHoweverItIsSplit(t *testing.T) {
	key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: noise(1200)})
	for name, value := range map[string]string{
		"token": token, "short": "hunter2", "punctuation": `p@ss/w+rd="<é>" \?&~~~>>>???`,
		"pem": string(key), "binary": string(noise(300)),
	} {
		m := masker(value)
		for encoding, text := range encodings(value) {
			data := []byte(strings.Repeat("before ", 300) + text + strings.Repeat(" after", 300))
			want := m.Mask(data)
			if hidden := bytes.Count(want, []byte("*")); hidden < len(value)-1 || len(want) != len(data) {
				t.Errorf("%s as %s: %d bytes hidden of %d", name, encoding, hidden, len(value))
			}
			if !m.Contains(data) || m.Contains(want) {
				t.Errorf("%s as %s: Contains is wrong", name, encoding)
			}
			for _, size := range []int{1, 7, 2111, len(data)} {
				if got, found := stream(m, data, size); !found || !bytes.Equal(got, want) {
					t.Errorf("%s as %s: writes of %d bytes give another result", name, encoding, size)
				}
			}
		}
	}
}

func TestOtherLanguagesEscapes(t *testing.T) {
	m := masker("a/b+c=d é~😀")
	for _, text := range []string{
		`a/b+c=d \u00e9~\ud83d\ude00`,         // Python json
		`a\/b+c=d \u00e9~\ud83d\ude00`,        // PHP
		`a/b\u002Bc=d \u00E9~\uD83D\uDE00`,    // .NET
		`a/b+c\u003dd é~😀`,                    // Gson
		`a/b%2Bc%3Dd%20%C3%A9~%F0%9F%98%80`,   // Python quote
		`a%2fb%2bc%3dd+%c3%a9%7e%f0%9f%98%80`, // .NET forms
	} {
		if got := string(m.Mask([]byte(text))); got != strings.Repeat("*", len(text)) {
			t.Errorf("%s: got %s", text, got)
		}
	}
}

func TestBase64KeepsNoBitOfTheValue(t *testing.T) {
	other := "X" + token[1:len(token)-1] + "o"
	for lead := range 3 {
		masked := func(value string) string {
			in := strings.Repeat("u", lead+3) + value + "rest"
			return string(masker(value).Mask([]byte(base64.StdEncoding.EncodeToString([]byte(in)))))
		}
		if a, b := masked(token), masked(other); a != b {
			t.Errorf("the result depends on the value: %s and %s", a, b)
		}
	}
}

func TestReformattedKeyIsFound(t *testing.T) {
	key := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: noise(200)}))
	m := masker(key)
	for _, end := range []string{"\r\n", " ", "\n    ", ""} {
		if !m.Contains([]byte(strings.ReplaceAll(key, "\n", end))) {
			t.Errorf("missed with line end %q", end)
		}
	}
	if m.Contains([]byte("expected -----BEGIN PRIVATE KEY-----")) {
		t.Error("the armour alone counts as the key")
	}
}

func TestLargestValue(t *testing.T) {
	for _, value := range [][]byte{noise(secret.MaxSize), bytes.Repeat([]byte("x"), secret.MaxSize)} {
		m := masker(string(value))
		data := []byte("= " + wrap(base64.StdEncoding.EncodeToString(value), 76, "\n"))
		if got, found := stream(m, data, 32<<10); !found || len(bytes.Trim(got, "=* \n")) > 0 {
			t.Error("missed in base64")
		}
		if !m.Contains(slices.Concat([]byte("a"), value, value)) {
			t.Error("missed as it is")
		}
	}
}

func TestOtherDataIsUntouched(t *testing.T) {
	data := slices.Concat(noise(1<<20), []byte(token[:39]+" "+token[1:]), []byte(wrap(hex.EncodeToString(noise(999)), 60, "\n")))
	for _, m := range []*Masker{masker(token), masker(""), New()} {
		if got, found := stream(m, data, 5000); found || !bytes.Equal(got, data) {
			t.Error("changed data that holds no value")
		}
	}
}

func TestEventsFlow(t *testing.T) {
	var out bytes.Buffer
	w := masker(token).Writer(&out)
	for _, event := range []string{"data: one\n\n", "{\"a\":1}\n", "log line\r\n", "data: " + strings.Repeat("A", 99) + "\n\n"} {
		out.Reset()
		if _, _ = io.WriteString(w, event); out.String() != event {
			t.Errorf("%q was held back", event)
		}
	}
}

func TestHoldBackIsNoOracle(t *testing.T) {
	released := func(value, data string) int {
		var out bytes.Buffer
		_, _ = io.WriteString(masker(value).Writer(&out), data)
		return out.Len()
	}
	for _, lead := range []string{"", "line\n", strings.Repeat(".", 5000)} {
		for n := range len(token) {
			if data := lead + token[:n]; released(token, data) != released("another, shorter value", data) {
				t.Fatalf("a right guess of %d bytes shows", n)
			}
		}
	}
}

func FuzzWriter(f *testing.F) {
	f.Add([]byte(token), []byte("Bearer "), []byte("\n"), uint16(3))
	f.Add([]byte("a b\n\"c\"/%41"), bytes.Repeat([]byte("Ab"), 1100), []byte("\r\n="), uint16(700))
	f.Fuzz(func(t *testing.T, value, before, after []byte, size uint16) {
		value = bytes.TrimSpace(value)
		if len(value) < 4 || len(value) > maxNested || bytes.Contains(value, []byte("*")) {
			return
		}
		m := masker(string(value))
		for _, data := range [][]byte{
			slices.Concat(before, value, after),
			slices.Concat(before, []byte(url.QueryEscape(string(value))), after),
			[]byte(wrap(base64.StdEncoding.EncodeToString(slices.Concat(before, value, after)), 64, "\n")),
		} {
			got, found := stream(m, data, int(size)+1)
			if !found || bytes.Contains(got, value) || !bytes.Equal(got, m.Mask(data)) {
				t.Fatalf("found %v in %q, giving %q", found, data, got)
			}
		}
	})
}

func BenchmarkWriter(b *testing.B) {
	for name, data := range map[string][]byte{
		"binary": noise(1 << 20),
		"text":   bytes.Repeat([]byte(`{"id": 12345, "url": "https:\/\/example.com\/a%20b", "title": "Some words"}`+"\n"), 14000),
	} {
		b.Run(name, func(b *testing.B) {
			w := masker(token).Writer(io.Discard)
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				for chunk := range slices.Chunk(data, 32<<10) {
					_, _ = w.Write(chunk)
				}
			}
		})
	}
}

func BenchmarkNew(b *testing.B) {
	for b.Loop() {
		masker(token)
	}
}

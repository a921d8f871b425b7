package integration

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

func init() {
	// load URL N makes N requests on one connection, and prints the seconds that the median one took.
	probes["load"] = func(args []string) int {
		count, _ := strconv.Atoi(args[1])
		req, _ := http.NewRequest(http.MethodGet, args[0], nil)
		req.Header.Set("Authorization", "Bearer "+os.Getenv("TOKEN"))
		var took []float64
		for range count {
			began := time.Now()
			resp, err := http.DefaultClient.Do(req)
			if err == nil {
				_, err = io.Copy(io.Discard, resp.Body)
			}
			if err != nil || resp.StatusCode != http.StatusOK {
				fmt.Fprintln(os.Stderr, resp, err)
				return 1
			}
			took = append(took, time.Since(began).Seconds())
		}
		fmt.Print(median(took))
		return 0
	}
}

func median(all []float64) float64 { return slices.Sorted(slices.Values(all))[len(all)/2] }

const besideRounds = 7

// besideDirect runs script by turns in a brokered sandbox and with the real value
// outside one, against the same server. The script prints a time in seconds.
func besideDirect(b *testing.B, handler http.HandlerFunc, script string) (direct, brokered float64, h *host) {
	h = anyHost(b)
	h.showTools()
	s := h.webService(wantsCanary(handler))
	c := h.serve(s.network(), grant("api", "brokered", "token", "env = 'TOKEN'", "output = true", fmt.Sprintf("http = ['%s/**']", s.URL)))
	script = strings.ReplaceAll(script, "URL", s.URL)
	var directs, brokereds []float64
	for range besideRounds {
		cmd := h.command(h.agentUID, "sh", "-c", script)
		cmd.Env = append(cmd.Env, "TOKEN="+canary, "SSL_CERT_FILE="+s.caFile)
		directs = append(directs, decode[float64](b, h.execute(cmd).ok()))
		brokereds = append(brokereds, decode[float64](b, c.prints("", script)))
	}
	b.ReportMetric(0, "ns/op")
	return median(directs), median(brokereds), h
}

func BenchmarkBrokeredDownload(b *testing.B) {
	const size, block = 1 << 30, 1 << 20
	binary := make([]byte, block)
	_, _ = rand.Read(binary)
	text := []byte(strings.Repeat(`{"id": 12345, "url": "https:\/\/example.com\/a%20b", "title": "Some words"}`+"\n", block/64))[:block]
	curl := curlWithToken + "-f -o /dev/null -w %{time_total} URL"
	for _, c := range []struct {
		name, script string
		data         []byte
	}{{"curl/binary", curl, binary}, {"curl/text", curl, text}, {"go/binary", probe + " load URL 1", binary}} {
		b.Run(c.name, func(b *testing.B) {
			direct, brokered, h := besideDirect(b, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Length", fmt.Sprint(size))
				for range size / block {
					_, _ = w.Write(c.data)
				}
			}, c.script)
			b.ReportMetric(size/block/direct, "direct-MiB/s")
			b.ReportMetric(size/block/brokered, "brokered-MiB/s")
			b.ReportMetric(direct/brokered, "ratio")
			keeper := h.daemon
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", keeper.Process.Pid))
			must(b, err)
			_, peak, _ := strings.Cut(string(status), "VmHWM:")
			b.ReportMetric(decode[float64](b, strings.Fields(peak)[0])/1024, "keeper-peak-MiB")
			h.stop()
			b.ReportMetric((keeper.ProcessState.UserTime()+keeper.ProcessState.SystemTime()).Seconds()/besideRounds, "daemon-cpu-s/GiB")
		})
	}
}

func BenchmarkBrokeredRequest(b *testing.B) {
	direct, brokered, _ := besideDirect(b, says(strings.Repeat("x", 1000)), probe+" load URL 1000")
	b.ReportMetric(direct*1000, "direct-ms")
	b.ReportMetric(brokered*1000, "brokered-ms")
	b.ReportMetric((brokered-direct)*1000, "added-ms")
}

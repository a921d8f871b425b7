package integration

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"os"
	"slices"
	"strings"
	"testing"
)

func init() {
	probes["fetch"] = func(args []string) int {
		req, _ := http.NewRequest(http.MethodGet, args[0], nil)
		req.Header.Set("Authorization", "Bearer "+os.Getenv("API_TOKEN"))
		resp, err := http.DefaultClient.Do(req)
		if err == nil {
			_, err = io.Copy(os.Stdout, resp.Body)
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	}
}

// servePreset starts the daemon with just a preset's grant on "token".
func (h *host) servePreset(s *webService, preset string, params ...string) *client {
	h.t.Helper()
	c := h.serve(s.network())
	command := []string{"grant", "add", preset, "--agent", "builder", "--item", "token"}
	for _, param := range params {
		command = append(command, "--set", param)
	}
	h.admin(command...).ok()
	return c
}

func (s *webService) saw(t *testing.T, want string) {
	t.Helper()
	if !slices.Contains(s.requests(), want) {
		t.Errorf("want %s among %q", want, s.requests())
	}
}

func TestStockHTTPClients(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.showTools()
	s := h.webService(wantsCanary(says("welcome")))
	h.workFile("Fetch.java", `public class Fetch { public static void main(String[] args) throws Exception {
		var c = java.net.URI.create(args[0]).toURL().openConnection();
		c.setRequestProperty("Authorization", "Bearer " + System.getenv("API_TOKEN"));
		c.getInputStream().transferTo(System.out); } }`)
	c := h.servePreset(s, "bearer", "url="+s.url)
	for program, script := range map[string]string{
		"curl":    `curl -H "Authorization: Bearer $API_TOKEN"`,
		"sh":      probe + " fetch", // a Go program
		"java":    "java Fetch.java",
		"node":    `node -e 'fetch(process.argv[1], {headers: {authorization: "Bearer " + process.env.API_TOKEN}}).then(r => r.text()).then(console.log)'`,
		"python3": `python3 -c 'import os, sys, urllib.request as u; print(u.urlopen(u.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["API_TOKEN"]})).read())'`,
	} {
		t.Run(program, func(t *testing.T) {
			needProgram(t, program)
			(&client{t, c.session, c.front}).prints("welcome", script+" "+s.url)
		})
	}
}

// gitServer returns a real git http-backend that has one repository, and its directory.
func (h *host) gitServer(name string) (http.HandlerFunc, string) {
	git, root := needProgram(h.t, "git"), h.dir+"/repositories"
	h.execute(h.command(os.Geteuid(), git, "init", "-q", "--bare", "-b", "main", root+name)).ok()
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=x"}}
	return func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength < 0 { // CGI has no chunked bodies
			body, _ := io.ReadAll(r.Body)
			r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
			_ = os.WriteFile(root+name+"/was-chunked", nil, 0o644)
		}
		backend.ServeHTTP(w, r)
	}, root + name
}

// A push of this size is chunked.
const commitAndPush = `cd app && git checkout -qb topic && head -c 3000000 /dev/urandom > big && git add big &&
	git -c user.name=a -c user.email=a@example.com commit -qm "Add it" && git push -u origin topic`

func TestGitHubPresets(t *testing.T) {
	needProgram(t, "gh")
	eachMode(t, func(t *testing.T, h *host) {
		git, repository := h.gitServer("/acme/app.git")
		s := h.webService(wantsCanary(func(w http.ResponseWriter, r *http.Request) {
			if r.Host == "github.com" {
				git(w, r)
				return
			}
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("Content-Type", "application/json")
			switch {
			case r.URL.Path != "/graphql":
				fmt.Fprint(w, `{"path": "`+r.URL.Path+`"}`)
			case bytes.Contains(body, []byte("createPullRequest")):
				fmt.Fprint(w, `{"data": {"createPullRequest": {"pullRequest": {"id": "P", "url": "https://github.com/acme/app/pull/1"}}}}`)
			case bytes.Contains(body, []byte("pullRequests(")):
				fmt.Fprint(w, `{"data": {"repository": {"pullRequests": {"nodes": []}}}}`)
			default:
				fmt.Fprint(w, `{"data": {"repository": {"id": "R", "name": "app", "owner": {"login": "acme"}, "defaultBranchRef": {"name": "main"}}}}`)
			}
		}))
		h.env = []string{s.proxy(h)}
		c := h.servePreset(s, "github-read")
		c.exits(0, shell("git clone git@github.com:acme/app.git"))
		c.prints("/repos/acme/app/issues", "gh api repos/acme/app/issues")
		if r := c.exits(1, shell(commitAndPush)); !strings.Contains(fmt.Sprint(r.Blocked), "git-receive-pack") {
			t.Errorf("blocked %q", r.Blocked)
		}
		c.prints("abadge-sandbox refused", "! gh api -X DELETE repos/acme/app 2>&1")

		add := func(preset string) result {
			return h.admin("grant", "add", preset, "--agent", "builder", "--item", "token", "--set", "repo=acme/app")
		}
		h.admin("grant", "rm", "builder-github-read").ok()
		add("github-push").ok()
		c.prints("/pulls", "cd app && git push -u origin topic && gh api repos/acme/app/pulls -f title=T -f head=topic -f base=main")
		c.exits(0, shell("git clone -b topic https://github.com/acme/app.git again && cmp app/big again/big"))
		if _, err := os.Stat(repository + "/was-chunked"); err != nil {
			t.Error("no push was chunked")
		}
		h.unconfined("git", "-C", "again", "fsck").ok()

		const create = "gh pr create -R acme/app -H topic -B main -t T -b B"
		c.exits(1, shell(create))
		h.admin("grant", "rm", "builder-github-push").ok()
		add("github-pr").fails(0, "GraphQL")
		c.prints("/pull/1", create)
		s.saw(t, "POST api.github.com/graphql +value")
	})
}

func TestGitLabPreset(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h := anyHost(t)
	git, _ := h.gitServer("/acme/team/app.git")
	s := h.webService(wantsCanary(git))
	c := h.servePreset(s, "gitlab", "url="+s.url, "project=acme/team/app")
	c.exits(0, shell("git clone "+s.url+"/acme/team/app.git && "+commitAndPush))
	c.exits(0, shell(`curl -H "PRIVATE-TOKEN: $GITLAB_TOKEN" -d title=T $GITLAB_HOST/api/v4/projects/acme%2Fteam%2Fapp/merge_requests`))
	s.saw(t, "POST api.test/api/v4/projects/acme%2Fteam%2Fapp/merge_requests +value")
}

func TestNpmPreset(t *testing.T) {
	t.Parallel()
	needProgram(t, "npm")
	h := anyHost(t)
	s := h.webService(wantsCanary(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			w.WriteHeader(http.StatusNotFound)
		}
		fmt.Fprint(w, "{}")
	}))
	c := h.servePreset(s, "npm-publish", "registry="+s.url+"/", "package=@acme/lib")
	h.workFile("package.json", `{"name": "@acme/lib", "version": "1.0.0"}`)
	c.prints("+ @acme/lib@1.0.0", "npm publish")
	s.saw(t, "PUT api.test/@acme%2flib +value")
	h.workFile("package.json", `{"name": "@acme/other", "version": "1.0.0"}`)
	c.prints("abadge-sandbox refused", "! npm publish 2>&1")
}

func TestPythonIndexPreset(t *testing.T) {
	t.Parallel()
	needProgram(t, "pip")
	h := anyHost(t)
	const wheel = "/packages/lib-1.0-py3-none-any.whl"
	s := h.webService(wantsCanary(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != wheel {
			fmt.Fprintf(w, `<!DOCTYPE html><a href="%s">lib</a>`, wheel)
			return
		}
		archive := zip.NewWriter(w)
		defer archive.Close()
		for name, text := range map[string]string{
			"lib.py": "print('installed')", "lib-1.0.dist-info/RECORD": "",
			"lib-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: lib\nVersion: 1.0\n",
			"lib-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		} {
			file, _ := archive.Create(name)
			fmt.Fprint(file, text)
		}
	}))
	h.servePreset(s, "python-index", "index="+s.url+"/simple").exits(0, shell("/usr/bin/pip install --target vendor lib"))
	if got := h.unconfined("/usr/bin/python3", "vendor/lib.py").ok(); got != "installed\n" {
		t.Errorf("got %q", got)
	}
	s.saw(t, "GET api.test"+wheel+" +value")
}

func TestKubernetesPreset(t *testing.T) {
	t.Parallel()
	needProgram(t, "kubectl")
	h := anyHost(t)
	s := h.webService(wantsCanary(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, map[string]string{
			"/api":  `{"kind": "APIVersions", "versions": ["v1"]}`,
			"/apis": `{"kind": "APIGroupList", "groups": []}`,
			"/api/v1": `{"kind": "APIResourceList", "groupVersion": "v1", "resources": [
				{"name": "pods", "kind": "Pod", "namespaced": true, "verbs": ["list"]},
				{"name": "secrets", "kind": "Secret", "namespaced": true, "verbs": ["list"]}]}`,
			"/api/v1/namespaces/shop/pods": `{"kind": "PodList", "apiVersion": "v1", "items": [{"metadata": {"name": "web-1"}}]}`,
		}[r.URL.Path])
	}))
	c := h.servePreset(s, "kubernetes-read", "server="+s.URL, "namespace=shop", "ca_file="+s.caFile)
	c.prints("web-1", "kubectl get pods")
	c.prints("abadge-sandbox refused", "! kubectl get secrets 2>&1")
}

CNI_BIN_DIR ?= /opt/cni/bin
NOMAD_VERSION ?= 1.6.3
NOMAD_BIN ?= $(CURDIR)/build/nomad-$(NOMAD_VERSION)/bin/nomad
FUZZTIME ?= 20s
VERSION ?= $(shell sed -n 's/^var Release = "\(.*\)"/\1/p' internal/model/config/version.go)
# The last release, which running containers, stored files and importers of pkg/ may come from.
# The fixtures that it writes go in directories named after its version.
RELEASED_VERSION = 1.1.0
RELEASED_COMMIT = fc3a0c190988e7a86508bf43893b550e9ec5f578
# Release 1.0.0, whose records and rules a later one has to convert.
FIRST_RELEASE_COMMIT = 5d4da51e1be8b1fbafc8b84660b02a599a51cddc
CONSUL_VERSION = 1.7.3
CONSUL = build/consul/bin/consul
COREDNS_VERSION = 1.8.4
COREDNS = build/coredns/bin/coredns
NFPM_VERSION = 2.48.0
NFPM = build/nfpm-$(NFPM_VERSION)/nfpm
GOLANGCI_LINT_VERSION = 2.12.2
GOLANGCI_LINT = build/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint
APIDIFF_VERSION = 0.0.0-20261211212107-2c960c75c82f
APIDIFF = build/apidiff-$(APIDIFF_VERSION)/apidiff

export CGO_ENABLED = 0
# A cache shared between checkouts reports the other's paths, which no exclusion matches.
export GOLANGCI_LINT_CACHE = $(CURDIR)/build/lint-cache
GOBUILD = go build -trimpath -ldflags '-s -w'
# Nomad reads the stock plugins' version, which they only know if the build says it.
STOCK = github.com/containernetworking/plugins
STOCK_VERSION = $(shell go list -m -f '{{.Version}}' $(STOCK))
# With the build's -trimpath, tests share its compiled packages. LAB_PREBUILT
# keeps a test that runs through sudo from building as root.
GOTEST = LAB_PREBUILT=1 go test -trimpath -count=1 -exec '$(CURDIR)/scripts/privileged.sh'
PROGRAMS = $(patsubst cmd/%/main.go,bin/%,$(wildcard cmd/*/main.go))
UNIT = ./cmd/... ./internal/... ./pkg/... ./test/seams
FIXTURES = build/cni-old build/ufw
RELEASES = build/released/$(RELEASED_COMMIT) build/first-release/$(FIRST_RELEASE_COMMIT)

.PHONY: build stock help demo demo-cluster install test test-unit test-integration test-vm test-vm-cluster test-nomad test-cluster test-mesh test-hosts \
	test-systemd test-packaging test-harness soak soak-node soak-mesh bench bench-agent bench-packets bench-crowded bench-policy bench-ipam bench-cluster bench-tool bench-services fuzz lint check-api dist clean lab featureless clients nomad linter \
	released released-records released-leases released-cluster released-history

build: ## Build static binaries into bin/
	$(GOBUILD) -o bin/ ./cmd/...

stock: ## Build the stock plugins and cnitool, as pinned in go.mod, into build/cni/
	go build -trimpath -ldflags '-s -w -X $(STOCK)/pkg/utils/buildversion.BuildVersion=$(STOCK_VERSION)' -o build/cni/ tool

released: $(RELEASES) ## Build the last release and the first from git history, into build/

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-18s%s\n", $$1, $$2 }' Makefile

demo: build stock ## Attach a container in throwaway namespaces and fetch a page from it
	@scripts/need.sh demo
	@scripts/privileged.sh scripts/demo.sh

demo-cluster: build stock nomad ## Join two nodes in throwaway namespaces, with a policy, a name and a rolling update
	@scripts/need.sh demo-cluster
	@NOMAD_BIN='$(NOMAD_BIN)' scripts/privileged.sh scripts/demo-cluster.sh

# sudo drops Go from PATH, so `make && sudo make install` installs what is built.
install: $(if $(shell command -v go),build) ## Copy the binaries to /opt/cni/bin (DESTDIR, CNI_BIN_DIR)
	@test -f bin/nomad-bridge-cni || { echo "Go is not on PATH and bin/ is empty. Run 'make' first, without sudo." >&2; exit 1; }
	@scripts/install.sh '$(DESTDIR)$(CNI_BIN_DIR)' $(PROGRAMS)

test: lab released ## Run the unit and integration tests
	$(GOTEST) -timeout 30m $(UNIT) ./test/integration -skip TestSoak

test-unit: ## Run the unit tests, which need no privilege
	go test -trimpath -count=1 $(UNIT)

test-integration: lab released ## Run the integration tests (RUN=pattern)
	$(GOTEST) -timeout 30m ./test/integration -skip TestSoak -run '$(value RUN)'

test-vm: lab build/vm/vmlinuz ## Run the TestVM tests under the distribution's kernel in QEMU (RUN=pattern)
	@scripts/need.sh vm
	go test -trimpath -c -o build/integration.test ./test/integration
	@cd test/integration && ../../scripts/vm/boot.sh env LAB_SAMPLE='$(LAB_SAMPLE)' ../../scripts/vm/test.sh ../../build/integration.test '$(or $(value RUN),^TestVM)'

test-vm-cluster: lab nomad build/vm/vmlinuz ## Run the cluster IPAM's TestVM tests in that VM, against a real Nomad server
	@scripts/need.sh vm
	go test -trimpath -c -o build/cluster.test ./test/cluster
	@cd test/cluster && ../../scripts/vm/boot.sh env NOMAD_BIN='$(NOMAD_BIN)' ../../scripts/vm/test.sh ../../build/cluster.test '^TestVM'

test-systemd: dist lab build/hosts build/vm/vmlinuz ## Install the .deb under a live systemd in QEMU, and check the units
	@scripts/need.sh vm packaging
	@packaging/check-systemd.sh

test-nomad: lab nomad ## Run jobs on a real Nomad agent (NOMAD_VERSION or NOMAD_BIN)
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) -timeout 30m ./test/agent ./test/nomad

test-cluster: lab released nomad ## Test the cluster IPAM against real Nomad servers
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) -timeout 30m ./test/cluster

test-mesh: lab released nomad ## Test cluster networks on several machines, with real Nomad servers (RUN=pattern)
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) -timeout 30m -parallel 5 ./test/mesh -skip TestSoak -run '$(value RUN)'

test-hosts: lab released nomad clients build/hosts build/prometheus $(CONSUL) ## Test beside real Docker, firewalld, podman, containerd, Nebula, Consul and Prometheus (RUN=pattern)
	NOMAD_BIN='$(NOMAD_BIN)' LAB_ROOT=1 $(GOTEST) -timeout 30m ./test/hosts -run '$(value RUN)'

test-packaging: dist stock ## Install the packages, and a fresh clone, in throwaway roots and use them
	@scripts/need.sh packaging
	@packaging/check.sh

test-harness: lab nomad $(COREDNS) ## Run the benchmarks and the soaks at a tiny scale
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) -timeout 30m ./test/bench
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) -timeout 30m ./test/integration ./test/mesh -run TestSoak

released-records: lab released build/vm/vmlinuz ## Have the last release write the record fixtures that are missing
	@scripts/need.sh vm
	go test -trimpath -c -o build/integration.test ./test/integration
	@scripts/released-records.sh build/integration.test internal/host/ledger/testdata/$(RELEASED_VERSION)/run

released-leases: lab released nomad ## Have the last release write the cluster IPAM's fixtures, if they are missing
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) ./test/cluster -v -run TestWriteReleasedLeases -released-leases=v1

released-cluster: lab released nomad ## Have the last release write the cluster networks' fixtures that are missing
	NOMAD_BIN='$(NOMAD_BIN)' $(GOTEST) ./test/mesh -v -run TestWriteReleasedCluster -released-cluster=$(RELEASED_VERSION)

released-history: lab released ## Have the last release write the history's fixture, if it is missing
	$(GOTEST) ./test/integration -v -run TestWriteReleasedHistory -released-history=$(RELEASED_VERSION)

soak: soak-node soak-mesh ## Run both model tests at length

soak-node: lab ## Run 10,000 random operations on one node and look for leaks (SOAK_FLAGS=-agent for with the agent on)
	LAB_STREAM=1 $(GOTEST) -timeout 60m ./test/integration -v -parallel 3 -run TestSoak -soak=10000 $(SOAK_FLAGS)

soak-mesh: lab nomad ## Run 3,000 random operations and faults on clusters under a policy (MESH_SOAK_FLAGS='-soak=N -seed=N')
	NOMAD_BIN='$(NOMAD_BIN)' LAB_STREAM=1 $(GOTEST) -timeout 12h ./test/mesh -v -parallel 3 -run TestSoak -soak=3000 $(MESH_SOAK_FLAGS)

bench: lab ## Compare with the stock chain, and with netavark if it can be had
	NETAVARK="$$(scripts/netavark.sh)" LAB_STREAM=1 $(GOTEST) -timeout 90m ./test/bench -run TestBench -v -bench-run

bench-packets: lab nomad ## Compare what a packet costs with a network of stock plugins that is routed by hand
	NOMAD_BIN='$(NOMAD_BIN)' LAB_ROOT=1 LAB_STREAM=1 $(GOTEST) -timeout 10m ./test/bench -run TestPacketCost -v -bench-run

bench-crowded: lab ## Measure calls beside many foreign rules, processes, files and routes
	LAB_STREAM=1 $(GOTEST) -timeout 30m ./test/bench -run TestCrowdedHost -v -bench-run

bench-agent: lab ## Measure how soon the agent mends, and what it and the history cost
	go test -trimpath ./internal/host/history -run NONE -bench Call -benchtime 1x
	LAB_STREAM=1 $(GOTEST) -timeout 30m ./test/bench -run TestAgentCost -v -bench-run

bench-policy: lab ## Measure what a policy costs, with 1,000 containers and 200 rules
	LAB_ROOT=1 LAB_STREAM=1 $(GOTEST) -timeout 10m ./test/bench -run TestPolicyCost -v -bench-run

bench-ipam: lab nomad ## Measure the cluster IPAM
	NOMAD_BIN='$(NOMAD_BIN)' LAB_STREAM=1 $(GOTEST) -timeout 30m ./test/cluster -run TestBench -v -bench-run

bench-cluster: lab nomad ## Measure a cluster network, and its agent with 1,000 peers
	NOMAD_BIN='$(NOMAD_BIN)' LAB_ROOT=1 LAB_STREAM=1 $(GOTEST) -timeout 30m ./test/bench -run TestClusterCost -v -bench-run

bench-tool: lab nomad ## Measure nomad-bridge with 1,000 simulated nodes
	NOMAD_BIN='$(NOMAD_BIN)' LAB_STREAM=1 $(GOTEST) -timeout 30m ./test/bench -run TestToolCost -v -bench-run

bench-services: lab nomad $(COREDNS) ## Measure service addresses with 10,000 services, and the resolver
	NOMAD_BIN='$(NOMAD_BIN)' LAB_ROOT=1 LAB_STREAM=1 $(GOTEST) -timeout 30m ./test/bench -run 'TestServicesCost|TestResolverCost' -v -bench-run

fuzz: ## Run each fuzz target for FUZZTIME
	@scripts/fuzz.sh $(FUZZTIME)

lint: linter ## Run go vet, golangci-lint and shellcheck
	@scripts/need.sh lint
	go vet -trimpath ./...
	GOFLAGS="$$(go env GOFLAGS) -trimpath" $(GOLANGCI_LINT) run ./...
	shellcheck .ci/run $(wildcard scripts/*.sh scripts/*/*.sh packaging/*.sh)

check-api: released $(APIDIFF) ## Fail if pkg/ would break a program written for the last release
	@scripts/check-api.sh $(APIDIFF) build/released/source

dist: build $(NFPM) ## Build archives, .deb and .rpm packages for amd64 and arm64, and nomad-bridge for each system, into dist/ (VERSION)
	@packaging/dist.sh $(NFPM) '$(VERSION)'

clean: ## Remove everything built or fetched
	rm -rf bin build dist

# What tests in throwaway namespaces need.
lab: build stock featureless $(FIXTURES)
	$(GOBUILD) -o build/ ./test/bench/floor
	@scripts/need.sh test

featureless:
	$(GOBUILD) -o build/ ./test/seams/featureless

# The plugins are in usr/lib/cni or usr/libexec/cni, by release.
build/cni-old:
	@scripts/unpack.sh $@.deb containernetworking-plugins
	@mv "$$(dirname "$$(find $@.deb/usr -type f -name host-local)")" $@ && rm -r $@.deb

$(RELEASES):
	@scripts/released.sh $(@D) $(@F)

build/ufw:
	@scripts/unpack.sh $@ ufw

build/hosts:
	@scripts/unpack.sh --with-dependencies $@ docker.io containerd firewalld dbus-daemon podman crun nebula busybox-static

# Static programs with the resolvers of Go and of musl, for tests to copy into containers.
clients: build/musl
	@scripts/need.sh hosts
	$(GOBUILD) -o build/clients/fetch-go ./test/hosts/fetch
	cd build/musl/usr && gcc -static -nostdinc -nostdlib -isystem include/*-linux-musl -o ../../clients/fetch-musl \
		lib/*/crt1.o lib/*/crti.o '$(CURDIR)/test/hosts/testdata/fetch.c' lib/*/libc.a -lgcc lib/*/crtn.o

build/musl:
	@scripts/unpack.sh $@ musl-dev

build/prometheus:
	@scripts/unpack.sh $@ prometheus

$(CONSUL):
	@scripts/conda.sh $(@:/bin/consul=) consul=$(CONSUL_VERSION)

$(COREDNS):
	@scripts/conda.sh $(@:/bin/coredns=) coredns=$(COREDNS_VERSION)

build/vm/vmlinuz:
	@scripts/need.sh vm
	@scripts/vm/kernel.sh build/vm

nomad: $(filter $(CURDIR)/build/%,$(NOMAD_BIN))

$(CURDIR)/build/nomad-%/bin/nomad:
	@scripts/conda.sh build/nomad-$* nomad=$* 'set NOMAD_BIN to a Nomad binary'

$(NFPM):
	GOBIN='$(CURDIR)/$(@D)' go install -trimpath github.com/goreleaser/nfpm/v2/cmd/nfpm@v$(NFPM_VERSION)

$(APIDIFF):
	GOBIN='$(CURDIR)/$(@D)' go install -trimpath golang.org/x/exp/cmd/apidiff@v$(APIDIFF_VERSION)

linter: $(GOLANGCI_LINT)

$(GOLANGCI_LINT):
	@scripts/conda.sh $(@:/bin/golangci-lint=) golangci-lint=$(GOLANGCI_LINT_VERSION) 2>/dev/null || \
		GOBIN='$(CURDIR)/$(@D)' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

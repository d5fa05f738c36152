version: "2"

run:
  timeout: 10m
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - asasalint
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocritic
    - gosec
    - intrange
    - makezero
    - mirror
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - noctx
    - nolintlint
    - nosprintfhostport
    - predeclared
    - reassign
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        public-packages-stand-alone:
          files: ["**/pkg/**"]
          deny:
            - pkg: nomad-bridge-cni/internal
              desc: pkg/ imports nothing from internal/
        pure-packages-do-no-io:
          files:
            - "**/internal/model/**"
            - "**/internal/config/**"
            - "**/internal/plan/**"
            - "**/internal/desired/**"
            - "**/internal/policy/**"
            - "**/internal/cnierr/**"
            - "!$test"
          list-mode: lax
          allow:
            - nomad-bridge-cni/internal/cnierr
            - nomad-bridge-cni/internal/config
            - nomad-bridge-cni/internal/model
          deny:
            - {pkg: nomad-bridge-cni/internal, desc: this package is pure}
            - {pkg: os, desc: this package is pure}
            - {pkg: syscall, desc: this package is pure}
            - {pkg: golang.org/x/sys, desc: this package is pure}
            - {pkg: github.com/vishvananda, desc: this package is pure}
        # A package that is listed neither as core nor as an edge counts as a service.
        services-know-no-core:
          files:
            - "**/internal/**"
            - "!**/internal/{adopt,attach,detach,gc,hostaccess,reattach,reconcile,repair,reset}/**"
            - &edges "!**/internal/{agent,cli,clusterconf,clusteripam,conflist,doctor,dropin,metrics,plugin,policyadmin}/**"
            - "!$test"
          deny:
            - {pkg: nomad-bridge-cni/internal/reconcile, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/hostaccess, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/detach, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/adopt, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/gc, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/reattach, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/repair, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/reset, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/attach, desc: imports run downwards only}
        only-edges-know-edges:
          files: ["**/internal/**", *edges, "!$test"]
          deny:
            - {pkg: nomad-bridge-cni/internal/agent, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/metrics, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/cli, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/clusterconf, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/clusteripam, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/conflist, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/doctor, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/dropin, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/policyadmin, desc: imports run downwards only}
            - {pkg: nomad-bridge-cni/internal/plugin, desc: imports run downwards only}
    exhaustive:
      default-signifies-exhaustive: true
    gosec:
      excludes:
        - G103 # some system calls have no safe wrapper
        - G104 # errcheck covers it
        - G115 # the kernel's interfaces are fixed-width integers throughout
        # Running plugins and opening files that root's configuration names is the job.
        - G204
        - G304
        - G702
        - G703
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Tests want seeded randomness and runnable files.
      - path: (_test\.go$|^test/)
        linters: [gosec]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [nomad-bridge-cni]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

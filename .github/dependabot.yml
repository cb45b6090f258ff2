version: 2
updates:
  - package-ecosystem: github-actions
    directories: [/, /packages/primus-ci]
    schedule:
      interval: monthly
    ignore:
      - dependency-name: "*"
        update-types: [version-update:semver-minor, version-update:semver-patch]
